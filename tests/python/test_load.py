"""Calling a bundle from Python."""

import dataclasses
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from processes import run_script

import flyback
from flyback.testing import assert_close


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: tuple


torch.export.register_dataclass(Result, serialized_type_name="test_load.Result")


class Scorer(torch.nn.Module):
    """Has nested, constant and keyword arguments, a product, and a buffer that it changes."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, parts, mode="scaled", *, rows):
        self.calls += 1
        scores = self.linear(x) * parts["scale"] + parts["pair"][0] - parts["pair"][1]
        return Result(scores, (self.linear.weight[rows], [self.calls.clone(), x.shape[0]], None))


def arguments(batch=5):
    parts = {"scale": torch.randn(3), "pair": [torch.randn(3), torch.randn(3)]}
    return torch.randn(batch, 4), parts, torch.tensor([2, 0])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path, eager = tmp_path_factory.mktemp("bundle") / "scorer.flyback", Scorer().requires_grad_(False)
    x, parts, rows = arguments()
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("batch", max=64)}
    flyback.export(eager, (x, parts, "scaled"), path, kwargs={"rows": rows}, dynamic_shapes=shapes)
    return path, eager


@pytest.fixture
def model(exported):
    return flyback.load(exported[0])


def test_results_are_plain_data_of_the_inputs_kind(exported, model):
    x, parts, rows = arguments(batch=7)
    expected = exported[1](x, parts, rows=rows)
    result = model(x, parts, rows=rows)
    picked, [calls, batch], nothing = result["extras"]
    assert (list(result), type(result["extras"]), type(result["extras"][1])) == (["scores", "extras"], tuple, list)
    assert (calls.item(), batch, type(batch), nothing, model.device) == (1, 7, int, None, "cpu")
    assert_close((result["scores"], picked), (expected.scores, expected.extras[0]))

    arrays = {"scale": parts["scale"].numpy(), "pair": [part.numpy() for part in parts["pair"]]}
    result = model(x.numpy(), arrays, rows=rows.numpy())
    assert type(result["scores"]) is np.ndarray
    assert (result["extras"][1][0].shape, result["extras"][1][0]) == ((), 2)
    assert_close(torch.from_numpy(result["scores"]), expected.scores)


def test_every_way_to_pass_an_argument(exported, model):
    x, parts, rows = arguments()
    expected = exported[1](x, parts, rows=rows).scores
    read_only = x.numpy().copy()
    read_only.flags.writeable = False
    for same in [
        torch.nn.Parameter(x),
        x.t().contiguous().t(),
        torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
        torch.complex(x, -x).conj().imag,
        x.flip(0).numpy()[::-1],
        read_only,
    ]:
        assert_close(model(same, parts, rows=rows)["scores"], expected)
    assert_close(model(x, types.SimpleNamespace(**parts), "scaled", rows=rows)["scores"], expected)
    assert_close(model(rows=rows, mode="scaled", parts=parts, x=x)["scores"], expected)


def test_instances_have_their_own_state_and_outlive_the_model(exported):
    x, parts, rows = arguments()
    calls = lambda instance: instance(x, parts, rows=rows)["extras"][1][0].item()
    model = flyback.load(exported[0], device=torch.device("cpu"), verify=True)
    assert [calls(model), calls(model)] == [1, 2]
    other = model.instance()
    assert [calls(other), calls(model)] == [1, 3]
    model.reset()
    assert [calls(model), calls(other)] == [1, 2]
    del model
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(calls, [other] * 100)) == list(range(3, 103))


def test_bad_arguments(model):
    x, parts, rows = arguments()
    for args, kwargs, message in [
        ((x, parts), {}, "takes the arguments 'x', 'parts', 'mode', 'rows', but did not get 'rows'"),
        ((x, parts, "scaled", rows), {}, "got 4 by position, where it takes at most 3"),
        ((x, parts), {"rows": rows, "row": rows}, "but got 'row'"),
        ((x, parts), {"rows": rows, "x": x}, "got 'x' twice"),
        ((x, parts, "plain"), {"rows": rows}, "mode was exported as the constant 'scaled', but is 'plain'"),
        ((x, parts, x), {"rows": rows}, "constant 'scaled', but is of type Tensor"),
        ((x, x), {"rows": rows}, "parts must have the fields 'scale', 'pair', but is of type Tensor"),
        ((x, parts | {"more": x}), {"rows": rows}, "but has 'scale', 'pair', 'more'"),
        ((x, parts | {"pair": [x]}), {"rows": rows}, r"parts\['pair'\] must be a list of 2 items, but has 1"),
        (([x], parts), {"rows": rows}, "'x' must be a PyTorch tensor or a NumPy array, but is of type list"),
        ((x.to_sparse(), parts), {"rows": rows}, "'x' must be a dense tensor"),
        ((x.to("meta"), parts), {"rows": rows}, "'x'"),
        ((x.numpy().astype(">f4"), parts), {"rows": rows}, "'x' must hold plain numbers.*>f4"),
        ((x.double(), parts), {"rows": rows}, "'x'.*32.*64"),
        ((torch.randn(65, 4), parts), {"rows": rows}, "'x'.*6[45].*6[45]"),
    ]:
        with pytest.raises(flyback.InputError, match=message):
            model(*args, **kwargs)
    assert model(x, parts, rows=rows)["extras"][1][0] == 1

    with pytest.raises(IndexError, match="out of range"):
        model(x, parts, rows=torch.tensor([0, 3]))
    model.reset()
    assert model(x, parts, rows=rows)["extras"][1][0] == 1


def test_bad_loads(exported, tmp_path):
    with pytest.raises(flyback.InputError, match=r"absent\.flyback"):
        flyback.load(tmp_path / "absent.flyback")
    with pytest.raises(flyback.InputError, match="tpu"):
        flyback.load(exported[0], device="tpu")
    with pytest.raises(flyback.Error, match="cpu"):
        flyback.load(exported[0], device="cuda")


def test_integer_inputs_and_inputs_that_the_model_changes(tmp_path):
    class Adder(torch.nn.Module):
        def forward(self, total, step):
            return total.add_(step) * 2

    path = tmp_path / "adder.flyback"
    flyback.export(Adder(), (torch.zeros(4), 3), path, dynamic_shapes=(None, torch.export.Dim.DYNAMIC))
    model = flyback.load(path)
    for total in [torch.ones(4), np.ones(4, np.float32), np.ones(8, np.float32)[::-2]]:
        assert model(total, np.int64(5)).tolist() == [12] * 4
        assert total.tolist() == [6] * 4
    with pytest.raises(flyback.InputError, match="'total' must be writable"):
        model(np.broadcast_to(np.float32(1), 4), 5)
    with pytest.raises(flyback.InputError, match=r"'step' must be a 64-bit integer, but is 2\.5"):
        model(torch.ones(4), 2.5)


def test_loads_and_inspects_where_torch_is_not_installed(exported):
    path, eager = exported
    printed = run_script(f"""
        import sys
        sys.modules["torch"] = None
        import flyback, flyback._cli, numpy as np
        assert flyback._cli.main(["inspect", {str(path)!r}]) == 0
        one = np.ones(3, np.float32)
        model = flyback.load({str(path)!r})
        result = model(np.ones((1, 4), np.float32), dict(scale=one, pair=(one, one)), rows=np.array([0, 1]))
        assert "libtorch" not in open("/proc/self/maps").read()
        print(*result["scores"][0])
    """)
    scores = torch.tensor([float(word) for word in printed.splitlines()[-1].split()])
    assert_close(scores, eager.linear(torch.ones(4)))
