"""That the Triton on the path builds what flyback writes. The values are checked under its interpreter and on a GPU."""

import re
import subprocess
from pathlib import Path

import pytest
import triton

import flyback
from flyback import _core, _triton

torch = pytest.importorskip("torch")
generated_cases = pytest.importorskip("generated_cases")

TRITON = {"codegen": "triton"}
MAP_BYTES = 128


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(tmp_path / "cache"))


def kernels_of(fn, *args, target="sm_90"):
    kernels = flyback.explain(fn, *args, target=target, options=TRITON).kernels
    assert {kernel.language for kernel in kernels} == {"Triton"}
    return kernels


def formals_of(kernel):
    return re.findall(r"\w+", re.search(rf"def {kernel.name}\((.*?)\):", kernel.source, re.DOTALL)[1])


def parameter_bytes(kernel):
    return _core.cubin_parameter_bytes(kernel.binary, kernel.name)


@pytest.mark.parametrize("name", generated_cases.BUNDLES)
def test_a_bundle_holds_generated_kernels(name, request, tmp_path):
    kept = request.config.getoption("keep_bundles")
    folder = kept / _triton.version() if kept else tmp_path
    folder.mkdir(parents=True, exist_ok=True)
    model, path = generated_cases.BUNDLES[name], folder / f"{name}.flyback"
    flyback.export(model, model.arguments(), path, target="sm_90", options=TRITON)
    # NVRTC's kernels come with their PTX, and Triton's are for sm_90a alone.
    assert re.findall(rb"\.entry (\w+)", path.read_bytes()) == [b"strided_copy"]


def test_a_product_uses_the_descriptors_that_this_triton_has():
    case = generated_cases.PRODUCTS["linear"]
    (kernel,) = kernels_of(case.fn, *case.arguments())
    words, load, maps = {
        "stable": ("warps, TMA", "a_tiles.load(", 2),
        "experimental": ("TMA through the experimental API", "tl._experimental_descriptor_load(", 2),
        None: ("plain loads", "a = tl.load(", 0),
    }[_triton.descriptor_api()]
    assert kernel.schedule.endswith(words)
    assert load in kernel.source
    assert parameter_bytes(kernel).count(MAP_BYTES) == maps
    assert kernel.ops == ["aten.addmm.default", "aten.gelu.default"]


@pytest.mark.parametrize("fn", [lambda x, y: x + 1, lambda x, y: (x + 1, y + 1)], ids=["alone", "in a combo"])
def test_an_argument_that_equals_one_is_a_constant(fn):
    def left_out(rows):
        """How many more formals the function has than its cubin has parameters. Triton may add some of its own."""
        x, y = torch.ones(rows, 30), torch.ones(7, 30)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # or a size of 1 would be static
            (kernel,) = kernels_of(fn, x, y)
        return len(formals_of(kernel)) - len(parameter_bytes(kernel))

    assert left_out(1) == left_out(3) + 1


def test_a_product_takes_sizes_of_64_bits():
    x, w = torch.ones(10, 64).half(), torch.ones(64, 64).half()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        kernels = kernels_of(lambda x, w, kept: (x[kept] @ w).relu(), x, w, torch.ones(10, dtype=torch.bool))
    assert "tl.int64" in kernels[-1].source
    assert "matmul" in kernels[-1].schedule


def machine_code(fn, x, folder):
    (kernel,) = kernels_of(fn, x)
    (path := folder / "kernel.cubin").write_bytes(kernel.binary)
    tools = Path(triton.__file__).parent / "backends/nvidia/bin"
    return subprocess.check_output([tools / "cuobjdump", "-sass", path], env={"PATH": tools}, text=True)


def test_elements_that_are_read_backwards_are_not_loaded_as_vectors(tmp_path):
    x = torch.ones(4096, 1040, dtype=torch.float16)
    assert "LDG.E.128" in machine_code(lambda x: x[:, 16:] * 2, x, tmp_path)
    assert "LDG.E.128" not in machine_code(lambda x: x[:, 1:-15].flip(1) * 2, x, tmp_path)


def test_a_draw_is_made_in_its_own_precision(tmp_path):
    for dtype in (torch.float32, torch.float64):
        code = machine_code(lambda x: torch.rand_like(x) + torch.randn_like(x), torch.ones(9, dtype=dtype), tmp_path)
        assert ("DFMA" in code) == (dtype == torch.float64)


def test_a_bad_index_trips_an_assertion():
    (kernel,) = kernels_of(lambda x, at: x[at], torch.ones(9), torch.zeros(4, dtype=torch.long))
    assert b"index out of range" in kernel.binary
