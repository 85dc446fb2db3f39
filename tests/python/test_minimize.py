import ast
import os
import re
import runpy

import faulty_backends as faulty
import pytest
import torch
from processes import run_python

import flyback
from flyback.testing import instantiate_device_type_tests, minimize


def ops_in(script):
    """The calls in the script's function, by name."""
    (fn,) = [node for node in ast.parse(script.read_text()).body if getattr(node, "name", "") == "fn"]
    return [
        ast.unparse(getattr(value, "func", value)).split(".")[-1]
        for value in (statement.value for statement in fn.body[:-1])
    ]


@pytest.fixture
def shrink(tmp_path, monkeypatch):
    """Minimizes, sees the script fail and then pass once the backend is mended, and gives its ops and its calls."""

    def run(backend, fn, *args, error=AssertionError, match=None, **options):
        script = minimize(fn, *args, backend=backend, path=tmp_path / "script.py", **options)
        print(script.read_text())
        with pytest.raises(error, match=match):
            runpy.run_path(str(script))
        with monkeypatch.context() as patch:
            patch.setattr(faulty, "mended", True)
            return ops_in(script), runpy.run_path(str(script))["calls"]

    return run


class TestMinimize:
    def test_finds_one_op_in_a_module_with_a_graph_break(self, device, shrink):
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.norm = torch.nn.Linear(9, 40), torch.nn.BatchNorm1d(40)

            def forward(self, x, *, scale):
                x = x.tanh()
                torch._dynamo.graph_break()
                values, places = self.norm(self.first(x)).max(0)
                return {"wrong": (values * x[:, :1]).sin().relu().sum(1) * scale, "right": places + 1}

        model = Model().to(device)
        ops, [(x,)] = shrink(faulty.wrong_sine, model, torch.randn(8, 9, device=device), kwargs={"scale": 2})
        assert (ops, x.shape, x.device.type) == (["sin"], (8, 40), torch.device(device).type)
        assert model.norm.num_batches_tracked == 0

    def test_keeps_strides_offsets_and_values(self, device, shrink):
        x = torch.tensor([1.1, -0.0, 3.3, torch.nan, -torch.inf] * 4, dtype=torch.bfloat16, device=device).view(2, 10)
        ops, [(kept,)] = shrink(faulty.wrong_at_an_offset_with_gaps, lambda x: (x * 3)[:, 1::2].sin() + 1, x)
        assert (ops, kept.stride(), kept.storage_offset()) == (["sin"], (10, 2), 1)
        torch.testing.assert_close(kept, (x * 3)[:, 1::2], rtol=0, atol=0, equal_nan=True)


instantiate_device_type_tests(TestMinimize, globals())


def test_a_script_for_flyback_fails_until_the_fault_is_mended(tmp_path):
    graph_module = torch.fx.symbolic_trace(lambda x: (x + 1).sinh().sum())
    with faulty.flyback_with_wrong_sinh():
        script = minimize(graph_module, torch.randn(300), path=tmp_path / "script.py")
    assert ops_in(script) == ["sinh"]
    assert set(re.findall(r"^(?:from|import) (\w+)", script.read_text(), re.M)) == {
        "torch",
        "flyback",
        "zlib",
        "base64",
    }
    with_fault = (
        f"import faulty_backends as f, runpy\nwith f.flyback_with_wrong_sinh(): runpy.run_path({str(script)!r})"
    )
    broken = run_python("-c", with_fault, PYTHONPATH=os.path.dirname(__file__))
    assert broken.returncode == 1
    assert "RMS error" in broken.stderr
    mended = run_python(str(script))
    assert mended.returncode == 0, mended.stderr


def test_keeps_two_ops_that_are_only_wrong_together(shrink):
    def fn(x, y):
        return ((x + y).sin().abs() * y - 1).cos().exp(), y.cos()

    assert shrink(faulty.wrong_cosine_after_a_sine, fn, torch.randn(5), torch.randn(5))[0] == ["sin", "cos"]


def test_a_wrong_write_to_an_input(shrink):
    def fn(x, y):
        x.mul_(2)
        x[1:].add_(y.exp())
        return y * 2

    x, y = torch.ones(4), torch.zeros(3)
    ops, [(written, _)] = shrink(faulty.writes_twice, fn, x, y, match="input")
    assert (ops, written.tolist(), x.tolist()) == (["add_"], [2, 2, 2], [1, 1, 1, 1])


def test_inputs_go_on_sharing_memory(shrink):
    base = torch.randn(9)
    assert shrink(faulty.wrong_for_shared_memory, lambda x, y: (x * y).abs(), base[:8], base[1:])[0] == ["x0 * x1"]


def test_a_wrong_gradient(shrink):
    x = torch.randn(6, requires_grad=True)
    assert shrink(faulty.wrong_gradient, lambda x: (x * 2).sin().sum(), x, grad=True, match="gradient")[0] == ["sin"]


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_fault_that_needs_a_second_size(shrink, dynamic):
    def fn(x):
        return (x.reshape(x.shape[0] * 2, -1) + 1).sin() / x.shape[0]

    first, *later = [(torch.randn(rows, 4),) for rows in (3, 5, 6, 7)]
    ops, calls = shrink(faulty.keeps_its_first_size, fn, *first, then=later, dynamic=dynamic)
    assert (ops, len(calls)) == (["sin"], 2)


def test_an_error_does_not_turn_into_another(shrink):
    fn, refused = lambda x: (x.tanh() + 1).sin() * 2, torch._dynamo.exc.BackendCompilerFailed
    assert shrink(faulty.refuses_sine_and_tanh, fn, torch.randn(3), error=refused, match="a sine")[0] == ["sin"]


def test_wrong_values_do_not_turn_into_wrong_strides(tmp_path):
    fn, backend = lambda x: x.cos().sin(), faulty.wrong_sine_and_strides_of_cosine
    assert ops_in(minimize(fn, torch.randn(3, 4), backend=backend, path=tmp_path / "script.py")) == ["sin"]


def test_subgraphs_and_changes_of_mode(shrink):
    def fn(x):
        with torch.autocast("cpu"), torch.no_grad():
            y = x @ x
        return torch.cond(y.sum() > 0, lambda x: x + 1, lambda x: x - torch.inf, (x.abs().sin(),)), y.sin()

    assert shrink(faulty.wrong_sine, fn, torch.rand(3, 3))[0] == ["sin"]
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to minimize"),
        ({"backend": "no_such_backend"}, "no backend is named 'no_such_backend'"),
        ({"backend": lambda gm, example_inputs: gm}, "could not import the backend"),
        ({"path": "no/such/folder/script.py"}, "a folder that exists"),
        ({"then": [torch.ones(2)]}, "tuples of arguments"),
    ],
)
def test_misuse(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(flyback.InputError, match=message):
        minimize(torch.sin, torch.ones(2), **options)
    assert not list(tmp_path.iterdir())
