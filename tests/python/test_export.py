"""What flyback.export takes, and what its bundles then do."""

import collections
import dataclasses
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from bundles import Function, assert_matches, exported, on, target_of
from torch import nn
from torch.export import Dim

import flyback
from flyback.testing import assert_close, dtypes, instantiate_device_type_tests

ANY = Dim.DYNAMIC
Pair = collections.namedtuple("Pair", ["low", "high"])


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 3))
        self.register_buffer("length", torch.zeros((), dtype=torch.int64))

    def forward(self, rows):
        self.keys.index_copy_(0, self.length + torch.arange(rows.shape[0]), rows)
        self.length += rows.shape[0]
        return self.keys


class TestExport:
    def test_dynamic_sizes_serve_1_and_keep_their_ranges(self, device, tmp_path):
        model = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.LayerNorm(24), nn.Linear(24, 5, bias=False))
        shapes = ({0: ANY, 1: Dim("length", max=40)},)
        bundle = exported(tmp_path, device, model, torch.randn(2, 3, 8), dynamic_shapes=shapes)
        for sizes in [(1, 1), (5, 40), (1, 7)]:
            assert_matches(bundle, device, model, torch.randn(*sizes, 8))
        with pytest.raises(flyback.InputError, match="size 1 to be between 1 and 40, but got 41"):
            bundle(torch.randn(2, 41, 8, device=device))

        x = torch.randn(2, 7, 8, device=device)
        transposed, shifted = x.mT.contiguous().mT, torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
        for other in (transposed, shifted):
            assert torch.equal(bundle(other), bundle(x))

    def test_guards_between_sizes_hold(self, device, tmp_path):
        model = Function(lambda _, x, y, z: (x.view(-1, 2).sum(1), y.reshape(-1, 3).amax(1), z[:2] * 2))
        shapes = ({0: 2 * Dim("pairs", max=50)}, {0: Dim.AUTO}, {0: ANY})
        x, y, z = torch.randn(6), torch.randn(9), torch.randn(4)
        bundle = exported(tmp_path, device, model, x, y, z, dynamic_shapes=shapes)
        assert_matches(bundle, device, model, torch.randn(10), torch.randn(15), torch.randn(3))
        for args, words in [((x[:5], y, z), "multiple of 2"), ((x, y[:8], z), "is 8"), ((x, y, z[:1]), "but got 1")]:
            with pytest.raises(flyback.InputError, match=words):
                bundle(*on(device, args))

    def test_lengths_that_an_op_needs_to_be_equal(self, device, tmp_path):
        model = Function(lambda _, x, at, rows: x.index_copy(0, at, rows))
        x, at, rows = torch.zeros(6, 2), torch.tensor([4, 0, 2]), torch.randn(3, 2)
        bundle = exported(tmp_path, device, model, x, at, rows, dynamic_shapes=(None, {0: ANY}, {0: ANY}))
        assert_matches(bundle, device, model, x, at[:1], rows[:1])
        with pytest.raises(flyback.InputError, match=r"expected f32\[3, 2\] on \w+, but got f32\[2, 2\]"):
            bundle(*on(device, (x, at, rows[:2])))

    def test_sizes_that_attention_needs_to_be_equal(self, device, tmp_path):
        model = Function(lambda _, *operands: F.scaled_dot_product_attention(*operands))
        args = [*(torch.randn(3, 2, 5, 8) for _ in range(3)), torch.randn(3, 1, 5, 5)]
        shapes = ({0: ANY, 2: ANY},) * 3 + ({0: ANY, 2: ANY, 3: ANY},)
        bundle = exported(tmp_path, device, model, *args, dynamic_shapes=shapes)
        assert_matches(bundle, device, model, *args)
        for position, dim in [(1, 0), (2, 0), (2, 2), (3, 0), (3, 2), (3, 3)]:
            short = [x.narrow(dim, 0, 2) if at == position else x for at, x in enumerate(args)]
            with pytest.raises(flyback.InputError):
                bundle(*on(device, short))

    def test_instances_have_their_own_state(self, device, tmp_path):
        first = exported(tmp_path, device, Cache(), torch.randn(2, 3), dynamic_shapes=({0: ANY},))
        second, eager, rows = first.instance(), Cache(), torch.randn(4, 3)
        early = first(rows[:1].to(device))
        assert_close(second(rows.flip(0).to(device)).cpu(), rows.flip(0))
        assert_close(first(rows[1:].to(device)).cpu(), rows)
        assert_close(early.cpu(), eager(rows[:1]))
        with pytest.raises(IndexError):
            first(rows[:1].to(device))
        with pytest.raises((IndexError, flyback.InputError)):
            first(rows[:1].to(device))
        first.reset()
        assert torch.equal(first(rows[:1].to(device)), early)

    def test_a_decomposed_program_updates_its_buffers_and_inputs(self, device, tmp_path):
        def step(model, x):
            before = model.total.clone()
            model.total.add_(x.sum())
            return before, x.mul_(2)

        program = torch.export.export(Function(step, total=torch.ones(())), (torch.ones(2, 3),)).run_decompositions()
        flyback.export(program, tmp_path / "step.flyback", target=target_of(device))
        bundle, x = flyback.load(tmp_path / "step.flyback"), torch.ones(3, 2, device=device).t()
        assert [bundle(x)[0].item() for _ in range(3)] == [1, 7, 19]
        assert (x == 8).all()

    def test_cond_and_while_loop(self, device, tmp_path):
        def run(model, x, steps):
            y = torch.cond(x.sum() > 0, lambda x: model.layer(x).relu(), lambda x: x - torch.tensor([1.0, 2, 3]), (x,))
            y = torch.cond(x.shape[0] > 3, lambda y: y * 2, lambda y: y + 1, (y,))
            count, z = torch.while_loop(
                lambda i, z: i < steps, lambda i, z: (i + 1, model.layer(z).tanh() + y), (torch.zeros_like(steps), x)
            )
            return count, z, y

        model = Function(run, layer=nn.Linear(3, 3))
        bundle = exported(tmp_path, device, model, torch.ones(4, 3), torch.tensor(2), dynamic_shapes=({0: ANY}, None))
        for x, steps in [(torch.rand(5, 3), 3), (-torch.rand(2, 3), 0), (torch.rand(1, 3), 1)]:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                y = model.layer(x).relu() if x.sum() > 0 else x - torch.tensor([1.0, 2, 3])
                y, z = y * 2 if len(x) > 3 else y + 1, x
                for _ in range(steps):
                    z = model.layer(z).tanh() + y
            given = x.to(device)
            got = bundle(given, torch.tensor(steps, device=device))
            assert_close(on("cpu", got), (torch.tensor(steps), z, y))
            assert got[1].data_ptr() != given.data_ptr()

    def test_sizes_and_assertions_from_data(self, device, tmp_path):
        def run(_, x, count):
            n = count.item()
            torch._check(n >= 1)
            torch._check(n <= 6)
            torch._assert_async((x > -100).all(), "x is too low")
            return torch.arange(n) * x[0], n + 1

        bundle = exported(tmp_path, device, Function(run), torch.ones(2), torch.tensor(3))
        assert_close(on("cpu", bundle(*on(device, (torch.ones(2), torch.tensor(5))))), (torch.arange(5.0), 6))
        for args, words in [
            ((torch.ones(2), torch.tensor(7)), "is 7"),
            ((-torch.ones(2) * 200, torch.tensor(2)), "low"),
        ]:
            with pytest.raises(flyback.InputError, match=words):
                bundle(*on(device, args))

    def test_floats_from_sizes_and_data(self, device, tmp_path):
        model = Function(lambda _, x: (x / torch.sym_sqrt(x.numel()), x * x.numel() ** -1.5 + x.max().item() / 3))
        bundle = exported(tmp_path, device, model, torch.randn(4), dynamic_shapes=({0: ANY},))
        assert_matches(bundle, device, model, torch.randn(11))

    @dtypes(torch.float32, torch.bfloat16)
    def test_convolutions(self, device, dtype, tmp_path):
        layers = nn.ModuleList(
            [
                nn.Conv2d(4, 8, 3, stride=2, padding=1),
                nn.Conv2d(4, 4, (3, 5), padding="same", dilation=(2, 1), groups=4, bias=False),
                nn.Conv2d(4, 6, 1),
                nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
                nn.Conv1d(4, 5, 4, stride=3),
                nn.Conv3d(4, 3, (1, 2, 3), padding=1),
            ]
        )

        def run(model, x):
            shaped = [x] * 4 + [x.flatten(2), x.unflatten(3, (2, 5))]
            return [layer(y) for layer, y in zip(model.layers, shaped, strict=True)]

        model, x = Function(run, layers=layers).to(dtype), torch.randn(3, 4, 9, 10, dtype=dtype)
        bundle = exported(tmp_path, device, model, x, dynamic_shapes=({0: ANY},))
        for batch in (1, 3):
            assert_matches(bundle, device, model, x[:batch])

    def test_products_of_every_float_type(self, device, tmp_path):
        model = Function(lambda _, *xs: [F.linear(x, x[0], x[0, :, 0]) @ x for x in xs])
        args = [torch.randn(2, 5, 7).to(dtype) for dtype in (torch.float64, torch.float32, torch.float16)]
        assert_matches(exported(tmp_path, device, model, *args), device, model, *args)


instantiate_device_type_tests(TestExport, globals())


@dataclasses.dataclass
class Answer:
    scores: torch.Tensor
    rest: tuple
    missing: None = None


torch.export.register_dataclass(Answer, serialized_type_name="test_export.Answer")


def test_arguments_and_results_keep_their_names_and_nesting(tmp_path):
    class Model(nn.Module):
        def forward(self, x, parts, count, *, scale, extra):
            low, high = parts["pair"]
            return Answer(x[:count] * scale, (Pair(low + extra, high.t()), [x, 3, None], x.shape[0] + count))

    x, pair = torch.randn(6), [torch.randn(2), torch.randn(2, 3)]
    shapes = {"x": {0: ANY}, "parts": {"pair": [None, None]}, "count": None, "scale": None, "extra": None}
    path, kwargs = tmp_path / "m.flyback", {"scale": 0.5, "extra": torch.ones(2)}
    flyback.export(Model(), (x, {"pair": pair}, 2), path, kwargs, shapes, target_of("cpu"))
    got = flyback.load(path)(x[:5], {"pair": pair}, 2, **kwargs)
    rest = ({"low": pair[0] + 1, "high": pair[1].t()}, [x[:5], 3, None], 7)
    assert_close(got, {"scores": x[:2] * 0.5, "rest": rest})
    assert got["rest"][0]["high"].is_contiguous()
    assert got["rest"][1][0].data_ptr() != x.data_ptr()


def test_one_example_for_several_inputs(tmp_path):
    class Model(nn.Module):
        def forward(self, x, y, z, skipped=None, last=None):
            return x - 2 * y + z * last

    x, path = torch.randn(3), tmp_path / "m.flyback"
    kwargs = {"last": x, "z": x, "y": x}
    flyback.export(Model(), (x,), path, kwargs, target=target_of("cpu"))
    *args, last = torch.randn(4, 3)
    assert_close(flyback.load(path)(*args, last=last), Model()(*args, last=last))
    with pytest.raises(flyback.InputError, match="at most 3"):
        flyback.load(path)(*args, last)
    with pytest.raises(flyback.InputError, match="were one tensor"):
        flyback.export(torch.export.export(Model(), (x,), kwargs), path)


def test_integer_arguments_keep_their_ranges(tmp_path):
    model, x = Function(lambda _, x, start, n: x[start : start + 2] * (n if n > 1 else 7)), torch.randn(8)
    bundle = exported(tmp_path, "cpu", model, x, 3, 4, dynamic_shapes=(None, ANY, ANY))
    assert_matches(bundle, "cpu", model, x, 0, 2)
    with pytest.raises(flyback.InputError, match="at least 2, but got 1"):
        bundle(x, 0, 1)


def test_ops_that_cannot_take_a_size_of_1(tmp_path):
    model = Function(lambda model, x, y: (model.norm(x), y[1:].t() @ y[:-1]), norm=nn.BatchNorm1d(3))
    args, path = (torch.randn(5, 3), torch.randn(6, 3)), tmp_path / "m.flyback"
    flyback.export(model.train(), args, path, dynamic_shapes=(({0: ANY}, {0: ANY}),), target=target_of("cpu"))
    assert_matches(flyback.load(path), "cpu", model, *reversed(args))


def test_attention_under_autocast(tmp_path):
    def run(_, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return F.scaled_dot_product_attention(x, x, x.bfloat16())

    x = torch.randn(1, 2, 3, 8)
    torch.testing.assert_close(exported(tmp_path, "cpu", Function(run), x)(x), run(None, x), atol=0.03, rtol=0.03)


def test_a_write_through_a_view_is_never_lost(tmp_path):
    def run(_, x):
        y = x.t() * 2
        y.view(-1)[0] = 7
        return y

    with pytest.raises(flyback.InputError, match="contiguous examples"):
        exported(tmp_path, "cpu", Function(run), torch.randn(4, 3).t())


def test_as_strided_sees_a_weight_as_it_lay(tmp_path):
    model = Function(lambda model, x: x + model.odd.as_strided((4,), (2,)), odd=torch.randn(16)[1::2])
    with pytest.raises(flyback.FallbackError, match="as_strided"):
        exported(tmp_path, "cpu", model, torch.ones(4))


def test_tied_weights_are_stored_once_and_unused_ones_not_at_all(tmp_path):
    table = torch.randn(512, 128)
    model = Function(
        lambda model, ids: (model.head(model.embed(ids)), model.embed(ids) @ model.flipped, model.corner + 1),
        embed=nn.Embedding.from_pretrained(table),
        head=nn.Linear(128, 512, bias=False),
        unused=nn.Linear(512, 512),
        flipped=table.t()[:, 1:],
        corner=torch.randn(1000, 1000)[3, :4],
    )
    model.head.weight = model.embed.weight
    assert_matches(exported(tmp_path, "cpu", model, torch.tensor([1, 5])), "cpu", model, torch.tensor([7, 511]))
    assert table.nbytes < (tmp_path / "model.flyback").stat().st_size < 1.5 * table.nbytes


def test_ops_that_need_pytorch_are_all_listed_and_nothing_is_written(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            ordered = x.sort().values
            return torch.cond(x.sum() > 0, torch.rand_like, torch.neg, (ordered,)), torch.linalg.inv(x)

    path = tmp_path / "model.flyback"
    path.write_text("older")
    with pytest.raises(flyback.FallbackError) as refused:
        flyback.export(Model(), (torch.randn(3, 3),), path)
    for words in (
        "aten.sort",
        "ordered = x.sort().values",
        "aten.rand_like",
        "aten.linalg_inv_ex",
        f"{Path(__file__).name}:",
    ):
        assert words in str(refused.value)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.flyback", "older")]


def test_misuse(tmp_path):
    model, args, path = nn.Linear(2, 2), (torch.ones(2),), tmp_path / "m.flyback"
    for call, words in [
        (lambda: flyback.export(torch.sin, args, path), "needs a torch.nn.Module"),
        (lambda: flyback.export(model, args), "needs the path"),
        (lambda: flyback.export(model, args[0], path), "must be a tuple"),
        (lambda: flyback.export(model, args, tmp_path / "no" / "m.flyback"), "folder that exists"),
        (lambda: flyback.export(model, args, path, target="sm_70"), "unsupported GPU"),
        (lambda: flyback.export(model, args, path, target=[]), "empty"),
        (lambda: flyback.export(nn.Linear(2, 2, device="meta"), (args[0].to("meta"),), path), "has no values"),
        (lambda: flyback.export(nn.Identity(), (torch.ones(2, dtype=torch.cfloat),), path), "complex64"),
    ]:
        with pytest.raises(flyback.InputError, match=words):
            call()
    assert not list(tmp_path.iterdir())
