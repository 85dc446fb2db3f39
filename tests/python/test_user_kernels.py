"""Users' Triton kernels as launches in compiled graphs and in bundles."""

import subprocess
from pathlib import Path

import pytest
import torch
from bundles import Function, target_of
from functorch.compile import make_boxed_func
from safetensors.torch import load_file, save_file

import flyback
from flyback import _core, _torch, _triton
from flyback._backend import backend_around
from flyback._compile import compile_graph
from flyback._export.functional import make_functional
from flyback._export.programs import program_of
from flyback._options import parse_options
from flyback._user_kernels.tracing import traceable_without_gpu, without_launches
from flyback.testing import assert_close, instantiate_device_type_tests, parametrize

triton = pytest.importorskip("triton")

import user_kernels as kernels  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402
from user_kernels import doubled, plus_one, plus_one_op  # noqa: E402

RUNNER = Path(_core.__file__).parent / "bin" / "flyback-run"
ROWS = (({0: torch.export.Dim.DYNAMIC},),)
ALL_DIMS = ((dict.fromkeys(range(3), torch.export.Dim.DYNAMIC),),)


def chain(x):
    return plus_one_op(plus_one(plus_one(x)))


def between_ops(x):
    return doubled(plus_one(x * 3)) - 1


def through_views(x):
    out = torch.empty_like(x)
    kernels.add_one[(triton.cdiv(x.numel(), 64),)](x, out.view(-1), x.numel(), BLOCK=64)
    doubled(out.view(-1, 8))
    return out


def on_input(x):
    doubled(x)
    doubled(x.view(-1, 8))


def on_views_with_gaps(x):
    doubled(x[:, 3:11])
    doubled(x[1::2])
    doubled(x[2].view(2, -1))


def onto_itself(x):
    kernels.add_one[(triton.cdiv(x.numel(), 64),)](x, x, x.numel(), BLOCK=64)


def on_two_views(x):
    kernels.add_to_both[(1,)](x[0], x[2], x[1], BLOCK=16)


def keeping_the_old_value(x):
    old = x * 3
    return doubled(old.clone()), old


def reading_the_old_input(x):
    old = x + 1
    return doubled(x) * old


def with_scalars(x):
    out = x.new_empty(16)
    kernels.scalars[(1,)](x, out, None, 0.5, True, 1, 4, 16, 2**40)
    return out


def with_tuple(x):
    out = x.new_empty(16)
    kernels.with_tuple[(1,)](out, (3, 1))
    return out


def with_heuristics(x):
    out = torch.empty_like(x)
    kernels.guessed_add_one[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, count=x.numel())
    return out


def with_host_descriptors(x):
    out = torch.empty_like(x)
    source, target = TensorDescriptor.from_tensor(x, [16, 32]), TensorDescriptor.from_tensor(out, [16, 32])
    kernels.negate_tiles[(triton.cdiv(x.shape[0], 16),)](source, target)
    return out


def with_device_descriptors(x):
    out = torch.empty_like(x)
    kernels.negate_tiles_on_device[(triton.cdiv(x.shape[0], 16),)](x, out, x.shape[0])
    return out


def training(x):
    # The partitioner merges the two tensors of zeros, which the kernel must still get apart.
    first, second = torch.zeros(16, device=x.device), torch.zeros(16, device=x.device)
    kernels.add_to_both[(1,)](first, second, x.detach(), BLOCK=16)
    return plus_one_op(x) * (first - 2 * second)


def with_twin_zeros(x):
    # The partitioner merges these too, and `second` must get only the row that it is given.
    first, second = torch.zeros(3, 16, device=x.device), torch.zeros(3, 16, device=x.device)
    kernels.add_to_both[(1,)](first[0], first[2], x.detach(), BLOCK=16)
    second[0] = first[0]
    return x[:3] * second


def last_element(x):
    out = x.new_empty(1)
    kernels.last_of[(1,)](x, out, x.shape[0])
    return out


def by_planes(x):
    out = x.new_empty(x.shape[2], x.shape[1], x.shape[0])
    kernels.copy_planes[(x.shape[2],)](x, out, x.stride(2), x.shape[0] * x.shape[1])
    return out


class WithSlicedWeight(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.randn(6, 64)[:, :32])

    def forward(self, x):
        out = torch.empty_like(x)
        kernels.copy_planes[(6,)](self.rows, out, self.rows.stride(0), 32)
        return out + x


# Each takes a tensor of [6, 32], and has these launches. "*" is a generated kernel.
CASES = {
    chain: ["add_one"] * 3,
    between_ops: ["*", "add_one", "double_rows", "*"],
    through_views: ["add_one", "double_rows"],
    on_input: ["double_rows"] * 2,
    on_views_with_gaps: ["double_rows"] * 3,
    onto_itself: ["add_one"],
    on_two_views: ["add_to_both"],
    keeping_the_old_value: ["*", "double_rows"],
    reading_the_old_input: ["*", "double_rows", "*"],
    with_scalars: ["scalars"],
    with_tuple: ["with_tuple"],
    with_heuristics: ["add_one"],
}


def launches(report):
    assert (report.fallbacks, report.library_calls) == ([], [])
    return ["*" if kernel.name.startswith("fused") else kernel.name for kernel in report.kernels]


def explained(fn, *args):
    return flyback.explain(fn, *args, target="sm_90")


def parameter_bytes(kernel, count):
    """Of the first few, since hidden ones follow."""
    return _core.cubin_parameter_bytes(kernel.binary, kernel.name)[:count]


@pytest.fixture
def builds(monkeypatch):
    """The arguments of each build that reaches Triton, with none remembered from other tests."""
    seen, build = [], _triton.build
    monkeypatch.setattr("flyback._user_kernels.launch._built", {})
    monkeypatch.setattr(_triton, "build", lambda *args: seen.append(args[1]) or build(*args))
    return seen


def exported(path, fn, *args, **options):
    flyback.export(Function(lambda _, *inputs: fn(*inputs)), args, path, **{"target": "sm_90", **options})
    return path.read_bytes()


@pytest.mark.parametrize("fn", CASES, ids=lambda fn: fn.__name__)
def test_launches_and_no_needless_copy(fn):
    assert launches(explained(fn, torch.randn(6, 32))) == CASES[fn]


def test_a_library_call_s_result_is_changed_where_it_lies():
    report = explained(lambda x, w: doubled(torch.conv1d(x, w).view(-1, 8)), torch.randn(2, 3, 8), torch.randn(4, 3, 1))
    assert [kernel.name for kernel in report.kernels] == ["double_rows"]


def test_the_report_has_the_source_and_each_kernel_is_built_once(builds):
    report = explained(chain, torch.randn(6, 32))
    assert "def add_one(source, target" in report.kernels[0].source
    assert "add_one: Triton, num_warps=2" in str(report)
    assert "3 (2 distinct)" in str(report)
    explained(chain, torch.randn(6, 32))
    assert len(builds) == 2


def test_scalars_are_typed_and_specialised_as_in_eager(builds):
    (kernel,) = explained(with_scalars, torch.randn(16)).kernels
    assert parameter_bytes(kernel, 7) == [8, 8, 4, 1, 4, 8, 8]
    (told,) = builds
    assert (told["bias"], told["KIND"], told["one"].passed_bytes) == (None, "sum", 0)
    aligned = [name for name, value in told.items() if getattr(value, "multiple_of_16", False)]
    assert aligned == ["source", "target", "wide", "big"]


def test_a_misaligned_pointer_is_not_taken_as_aligned(builds):
    explained(lambda x, y: (plus_one(x), plus_one(y[4:]), plus_one(y[1:])), torch.randn(65)[1:], torch.randn(68))
    assert [(told["source"].multiple_of_16, told["count"].multiple_of_16) for told in builds] == [
        (False, True),
        (True, True),
        (False, False),
    ]


def test_descriptors():
    x = torch.randn(40, 32)
    report = explained(lambda x: with_device_descriptors(with_host_descriptors(x)), x)
    assert launches(report) == ["negate_tiles", "negate_tiles_on_device"]
    assert parameter_bytes(report.kernels[0], 6) == [128, 4, 4, 8, 8, 128]


def trained_for_gpu(fn, x):
    """The forward and backward graphs."""
    graphs = []

    def compile_for_gpu(gm, inputs):
        graphs.append(compile_graph(gm, inputs, parse_options({"fallback": "error"}), "sm_90"))
        return make_boxed_func(without_launches(gm))

    with traceable_without_gpu(["sm_90"]):
        torch.compile(fn, backend=backend_around(compile_for_gpu), fullgraph=True)(x).sum().backward()
    return graphs


def test_a_write_to_an_equal_tensor_is_not_taken_for_the_kernel_s():
    forward, _ = trained_for_gpu(with_twin_zeros, torch.randn(6, 16, requires_grad=True))
    assert "select_scatter" in forward.kernels()[-1][0]


def test_dynamic_sizes_and_a_backward_graph(builds):
    x = torch.randn(6, 16, requires_grad=True)
    torch._dynamo.mark_dynamic(x, 0)
    graphs = trained_for_gpu(training, x)
    forward, backward = ([graph.kernels()[row[0]][0] for row in graph.launches()] for graph in graphs)
    assert {"add_one", "add_to_both"} < set(forward)
    assert backward[1:] == ["add_one"]
    (count,) = (told["count"] for told in builds if "count" in told)
    assert (count.multiple_of_16, count.passed_bytes) == (True, 4)


def test_which_config_is_taken_and_why():
    x = torch.randn(300)
    add, kernel = kernels.tuned_accumulate()
    assert "BLOCK=64" in (schedule := explained(add, x, x.clone()).kernels[0].schedule)
    assert "none was timed" in schedule
    kernel.cache[300, "torch.float32", "torch.float32"] = kernels.CONFIGS[1]
    assert "BLOCK=256" in (schedule := explained(add, x, x.clone()).kernels[0].schedule)
    assert "cached choice" in schedule
    add, kernel = kernels.tuned_accumulate([kernels.CONFIGS[0], triton.Config({"BLOCK": 48}), kernels.CONFIGS[1]])
    kernel.cache[300, "torch.float32", "torch.float32"] = kernel.configs[1]
    assert "BLOCK=64" in explained(add, x, x.clone()).kernels[0].schedule


def test_what_cannot_be_launched_is_a_fallback_or_an_export_error(tmp_path):
    def bad_block(x):
        kernels.add_one[(1,)](x, x, 48, BLOCK=48)
        return x + 1

    (fallback,) = explained(bad_block, torch.randn(48)).fallbacks
    assert "add_one does not compile" in fallback.reason
    (fallback,) = explained(plus_one, torch.ones(8, dtype=torch.uint16)).fallbacks[-1:]
    assert "add_one has a tensor of a dtype" in fallback.reason
    with pytest.raises(flyback.FallbackError, match="add_one does not compile"):
        exported(tmp_path / "m.flyback", bad_block, torch.randn(48))
    with pytest.raises(flyback.FallbackError, match="add_one needs a GPU"):
        exported(tmp_path / "m.flyback", plus_one, torch.randn(48), target="cpu")
    with pytest.raises(flyback.InputError, match="add_one needs a GPU"):
        flyback.explain(plus_one, torch.randn(48), target="cpu")


def test_a_bundle_has_a_plan_for_sizes_beyond_32_bits(tmp_path, builds):
    program = torch.export.export(Function(lambda _, x: plus_one_op(x)), (torch.randn(32),), dynamic_shapes=ROWS)
    assert "flyback_tests.plus_one" in str(program.graph)
    flyback.export(program, tmp_path / "m.flyback", target="sm_90")
    assert [(told["count"].multiple_of_16, told["count"].passed_bytes) for told in builds] == [(False, 4), (False, 8)]


def test_a_kernel_that_needs_32_bit_sizes_exports_with_dynamic_ones(tmp_path, builds):
    assert b"last_of" in exported(tmp_path / "m.flyback", last_element, torch.randn(32), dynamic_shapes=ROWS)
    assert [told["count"].passed_bytes for told in builds] == [4, 8]
    with pytest.raises(flyback.InputError, match="last_of does not compile"):
        _triton.build(kernels.last_of, builds[1], {}, 90)


@pytest.mark.parametrize("fn", [on_views_with_gaps, with_heuristics, with_host_descriptors], ids=lambda fn: fn.__name__)
def test_direct_calls_export_with_no_copy(fn, tmp_path):
    contents = exported(tmp_path / "m.flyback", fn, torch.randn(6, 32))
    assert CASES.get(fn, ["negate_tiles"])[0].encode() in contents
    assert b"fused" not in contents


def test_a_direct_call_keeps_the_strides_that_it_was_traced_with(tmp_path):
    def first_column(x):
        doubled(x[:, :1])

    assert b"fused" in exported(tmp_path / "m.flyback", doubled, torch.randn(32, 6).t())
    with pytest.raises(flyback.InputError, match="'rows' of the Triton kernel double_rows would have other strides"):
        exported(tmp_path / "m.flyback", first_column, torch.randn(6, 64)[:, :32])


def test_a_stride_that_the_program_reads_is_that_of_the_kernel_s_tensor():
    x = torch.randn(4, 3, 5).permute(2, 1, 0)
    with traceable_without_gpu(["sm_90"]):
        gm = make_functional(program_of(Function(lambda _, x: by_planes(x)), (x,), {}, ALL_DIMS)).gm
    (launch,) = filter(_torch.calls_user_kernel, gm.graph.nodes)
    given = torch.fx.map_arg(launch.kwargs["kwargs"], lambda node: node.meta["val"])
    assert str(given["stride"]) == str(given["source"].stride(2)) != "1"


def test_a_weight_keeps_its_strides(tmp_path):
    flyback.export(WithSlicedWeight(), (torch.randn(6, 32),), tmp_path / "m.flyback", target="sm_90")
    assert b"copy_planes" in (tmp_path / "m.flyback").read_bytes()


def test_export_refuses_what_it_would_lose(tmp_path, monkeypatch):
    def padded(x):
        out = with_host_descriptors(x)
        source = TensorDescriptor.from_tensor(x, [16, 32], padding="nan")
        kernels.negate_tiles[(1,)](source, TensorDescriptor.from_tensor(out, [16, 32]))
        return out

    def scaled(x):
        kernels.scalars[(1,)](x, x, None, x.shape[0] ** -0.5, True, 1, 4, 16, 2**40, "sum")

    def shifted(x):
        kernels.fill_with_shift[(1,)](x)

    path, x = tmp_path / "m.flyback", torch.randn(6, 32)
    with pytest.raises(flyback.InputError, match="negate_tiles takes a descriptor with padding='nan'"):
        exported(path, padded, x)
    with pytest.raises(flyback.FallbackError, match=r"the float 'scale'.*make that dim static"):
        exported(path, scaled, x, dynamic_shapes=ROWS)
    exported(path, shifted, x)
    monkeypatch.setattr(kernels, "SHIFT", triton.language.constexpr(2))
    with pytest.raises(flyback.FallbackError, match="the global SHIFT, which has changed"):
        exported(path, shifted, x)
    monkeypatch.setattr(kernels.add_one, "pre_run_hooks", [print])
    with pytest.raises(flyback.FallbackError, match="add_one has a pre_hook or a pre-run hook"):
        exported(path, plus_one, x)


def assert_runs_as_eager(compiled, fn, *args):
    """Returns how many kernels `compiled` launched. It gets `args` themselves, with their alignment."""
    copies = [arg.clone() for arg in args]
    before = flyback.stats()
    got = compiled(*args)
    after = flyback.stats()
    assert after["fallback_calls"] == before["fallback_calls"]
    expected = fn(*copies)
    if expected is not None:
        assert_close(got, expected)
    assert_close(list(args), copies)
    return after["kernel_launches"] - before["kernel_launches"]


def compiled_strictly(fn, **options):
    return torch.compile(fn, backend="flyback", fullgraph=True, options={"fallback": "error"}, **options)


def needs_tma():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no TMA")


class TestOnGpu:
    @parametrize("fn", list(CASES), name_fn=lambda fn: fn.__name__)
    def test_values(self, device, fn):
        x = torch.randn(6, 32, device=device)
        assert assert_runs_as_eager(compiled_strictly(fn), fn, x) == len(CASES[fn])

    def test_a_library_call_s_result(self, device):
        fn = lambda x, w: doubled(torch.conv1d(x, w).view(-1, 8))
        x, w = (torch.randint(5, shape, device=device).float() for shape in ((2, 3, 8), (4, 3, 1)))
        assert assert_runs_as_eager(compiled_strictly(fn), fn, x, w) == 1

    def test_a_later_input_may_be_misaligned_or_of_another_size(self, device):
        def fn(x):
            return chain(x), plus_one(x[x.shape[0] // 2 :])

        compiled = compiled_strictly(fn, dynamic=True)
        for start, count in [(0, 256), (1, 256), (0, 333), (3, 70), (0, 256)]:
            assert assert_runs_as_eager(compiled, fn, torch.randn(400, device=device)[start : start + count]) == 4

    def test_the_first_call_tunes_and_later_ones_launch_the_winner(self, device):
        add, kernel = kernels.tuned_accumulate()
        compiled = compiled_strictly(add)
        x, total = torch.randn(2, 5000, device=device).unbind()
        reference = lambda x, total: total.add_(x) * 2
        assert_runs_as_eager(compiled, reference, x.clone(), total.clone())
        assert len(kernel.cache) == 1
        kernel.best_config = None
        assert assert_runs_as_eager(compiled, reference, x.clone(), total.clone()) == 2
        assert kernel.best_config is None
        assert "cached choice" in flyback.explain(add, x.clone(), total.clone()).kernels[0].schedule
        add, _ = kernels.tuned_accumulate()
        assert "fastest" in flyback.explain(add, x.clone(), total.clone()).kernels[0].schedule

    def test_descriptors(self, device):
        needs_tma()
        for fn in (with_host_descriptors, with_device_descriptors):
            compiled = compiled_strictly(fn)
            for rows in (48, 100, 7):
                assert assert_runs_as_eager(compiled, torch.neg, torch.randn(rows, 32, device=device)) == 1

    @parametrize("model", [training, with_twin_zeros], name_fn=lambda fn: fn.__name__)
    def test_training(self, device, model):
        x = torch.randn(6, 16, device=device, requires_grad=True)
        results = []
        for fn in (compiled_strictly(model), model):
            out = fn(x)
            results.append([out.detach(), *torch.autograd.grad(out.sum(), x)])
        assert_close(*results)

    def test_a_bundle_runs_in_python_and_without_it(self, device, tmp_path):
        add, kernel = kernels.tuned_accumulate()

        def fn(x):
            return add(between_ops(x), chain(x))

        path = tmp_path / "m.flyback"
        exported(path, fn, torch.randn(6, 32, device=device), dynamic_shapes=ROWS, target=None)
        assert len(kernel.cache) == 1
        bundle = flyback.load(path)
        for rows in (6, 1, 77):
            x = torch.randn(rows, 32, device=device)
            assert_close(bundle(x), fn(x))
        save_file({"args_0": x.cpu()}, tmp_path / "in.safetensors")
        command = [RUNNER, path, "--inputs", "in.safetensors", "--outputs", "out.safetensors", "--device", "cuda"]
        run = subprocess.run(command, env={}, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stderr
        assert_close(load_file(tmp_path / "out.safetensors")["output0"], fn(x).cpu())

    def test_a_bundle_keeps_the_strides_of_examples_and_weights(self, device, tmp_path):
        path = tmp_path / "m.flyback"
        example = torch.randn(4, 3, 5).permute(2, 1, 0)
        exported(path, by_planes, example, dynamic_shapes=ALL_DIMS, target=target_of(device))
        x = torch.randn(6, 7, 3, device=device)
        assert_close(flyback.load(path)(x), x.permute(2, 1, 0).contiguous())
        model, x = WithSlicedWeight(), torch.randn(6, 32)
        flyback.export(model, (x,), path, target=target_of(device))
        assert_close(flyback.load(path)(x.to(device)).cpu(), model.rows + x)

    def test_a_bundle_whose_kernel_needs_32_bit_sizes(self, device, tmp_path):
        exported(tmp_path / "m.flyback", last_element, torch.randn(32), dynamic_shapes=ROWS, target=target_of(device))
        bundle, x = flyback.load(tmp_path / "m.flyback"), torch.randn(77, device=device)
        assert_close(bundle(x), x[-1:])
        with pytest.raises(flyback.InputError, match="beyond 32 bits"):
            bundle(torch.empty(2**31, device=device))

    def test_a_bundle_with_descriptors(self, device, tmp_path):
        needs_tma()
        fn = lambda x: with_device_descriptors(with_host_descriptors(x) * 2)
        exported(tmp_path / "m.flyback", fn, torch.randn(48, 32), dynamic_shapes=ROWS, target=target_of(device))
        x = torch.randn(100, 32, device=device)
        assert_close(flyback.load(tmp_path / "m.flyback")(x), x * 2)


instantiate_device_type_tests(TestOnGpu, globals(), only_for="cuda")
