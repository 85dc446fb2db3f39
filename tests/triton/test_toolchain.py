"""How generated kernels are built, on modules written by hand."""

import os
import re
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton
from triton.backends.nvidia.compiler import CUDAOptions

import flyback
from flyback import ToolchainError, _core
from flyback._core import DescriptorPassing, DType, Parameter, ParameterKind
from flyback._triton_toolchain import Toolchain
from flyback._triton_toolchain.messages import Source

IMPORTS = "import triton\nimport triton.language as tl\n\nfrom flyback.triton import helpers as fb\n"
FLOATS = Parameter(ParameterKind.Pointer, DType.Float32, multiple_of_16=True)
HOSTILE = {"TRITON_INTERPRET": "1", "TRITON_DEBUG": "1", "TRITON_DEFAULT_FP_FUSION": "1", "PTXAS_OPTIONS": "--no-such"}

COMBO = """
@triton.jit
def before(x, n):
    tl.device_assert(x * n + n > 0, "not positive")
    return x


@triton.jit
def chosen(values, n, scale):
    x = before(tl.program_id(0) * 128 + tl.arange(0, 128), n)
    tl.store(values + x, tl.load(values + x * n) * scale + 3.0)


@triton.jit
def after(values):
    pass
"""


def combo(asserts=False, **assumed):
    size = Parameter(ParameterKind.Size, DType.Int64, fits_32_bits=True, **assumed)
    formals = [("values", FLOATS, []), ("n", size, []), ("scale", Parameter(ParameterKind.Real, DType.Float32), [])]
    return Source("chosen", IMPORTS + COMBO, formals, warps=2, asserts=asserts)


def simple(body="tl.store(out, 1.0)", first=""):
    return Source("simple", f"{IMPORTS}{first}\n@triton.jit\ndef simple(out):\n    {body}\n", [("out", FLOATS, [])])


def parameter_bytes(binary):
    every = _core.cubin_parameter_bytes(binary.cubin, binary.name)
    return every[: len(every) - len(binary.scratch_bytes)]


@pytest.fixture(scope="module")
def toolchain():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in HOSTILE.items():
            patch.setenv(name, value)
        return Toolchain()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_batch_is_built_as_it_asks_whatever_the_environment_says(toolchain):
    in_tritons_cache = set(os.listdir(os.environ["TRITON_CACHE_DIR"]))
    built = toolchain.build([combo(), combo(equal_to_1=True), combo(asserts=True), combo()], 90)
    assert [was_cached for _, was_cached in built] == [False, False, False, True]
    plain, with_one, asserting, again = (binary for binary, _ in built)
    assert (plain.name, plain.warps, plain.cubin) == ("chosen", 2, again.cubin)
    assert (parameter_bytes(plain), parameter_bytes(with_one)) == ([8, 4, 4], [8, 4])
    assert set(os.listdir(os.environ["TRITON_CACHE_DIR"])) == in_tritons_cache

    assert b"not positive" in asserting.cubin
    assert b"overflow" not in asserting.cubin
    assert b"not positive" not in plain.cubin
    for folder in (tempfile.gettempdir(), Path(flyback.__file__).parent, Path(triton.__file__).parent):
        assert os.fsencode(folder) not in asserting.cubin


def test_floats_are_not_contracted(toolchain):
    ((binary, _),) = toolchain.build([combo()], 80)
    assert ".target sm_80" in binary.ptx
    assert set(re.findall(r"\b(?:mul|add|fma)\S*\.f32", binary.ptx)) == {"mul.rn.f32", "add.rn.f32"}


def test_libdevice_keeps_subnormals_where_triton_can(toolchain):
    if "enable_reflect_ftz" not in CUDAOptions.__dataclass_fields__:
        pytest.skip("this Triton always flushes them")
    ((binary, _),) = toolchain.build([simple("tl.store(out, tl.extra.cuda.libdevice.floor(tl.load(out)))")], 80)
    assert "cvt.rmi.f32.f32" in binary.ptx


def test_a_descriptor_keeps_its_form(toolchain):
    loads = {
        "stable": "tiles.load([0, 0])",
        "experimental": "tl._experimental_descriptor_load(tiles, [0, 0], [8, 32], tl.float32)",
    }
    if toolchain.descriptor_api is None:
        pytest.skip("this Triton has no descriptors")
    text = (
        f"{IMPORTS}@triton.jit\ndef tiled(tiles, out):\n    tl.store(out, tl.sum({loads[toolchain.descriptor_api]}))\n"
    )
    formals = [("tiles", Parameter(ParameterKind.Map, DType.Float32), [8, 32]), ("out", FLOATS, [])]
    ((binary, _),) = toolchain.build([Source("tiled", text, formals)], 90)
    (form,) = binary.descriptors
    assert (form.box, parameter_bytes(binary)[0]) == ([8, 32], 128)
    assert form.passing != DescriptorPassing.Address


def test_a_warm_cache_needs_no_process(toolchain, monkeypatch):
    ((cold, _),) = toolchain.build([simple()], 90)
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    later = Toolchain()
    ((warm, was_cached),) = later.build([simple()], 90)
    assert (was_cached, warm.cubin) == (True, cold.cubin)
    for source, capability in ((simple(), 80), (simple()._replace(stages=2), 90)):
        with pytest.raises(ToolchainError, match="cannot start the process that builds Triton kernels"):
            later.build([source], capability)


def test_an_unwritable_cache_is_no_error(toolchain, cache):
    cache.write_text("in the folder's way")
    assert [toolchain.build([simple()], 90)[0][1] for _ in range(2)] == [False, False]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (simple("tl.store(out, undefined)"), "undefined is not defined"),
        (simple()._replace(name="other"), "has no function other"),
        (simple(first="import os; os.write(2, b'LLVM ' + b'ERROR'); os.abort()"), "(?s)crashed.*LLVM ERROR"),
        (
            simple('tl.store(out, tl.inline_asm_elementwise("frob $0;", "=r", [], tl.float32, True, 1))'),
            "Not a name of any known instruction",
        ),
    ],
    ids=["front end", "name", "crash", "ptxas"],
)
def test_a_failure_shows_the_source_and_the_message_and_leaves_the_toolchain_usable(toolchain, source, message):
    with pytest.raises(ToolchainError, match=message) as raised:
        toolchain.build([simple(), source], 90)
    assert f"kernel {source.name} for sm_90" in str(raised.value)
    assert source.text in str(raised.value)
    assert toolchain.build([simple("tl.store(out, 2.0)")], 90)[0][0].cubin


def test_threads_get_their_own_kernels(toolchain):
    with ThreadPoolExecutor(3) as threads:
        built = threads.map(lambda warps: toolchain.build([simple()._replace(warps=warps)], 90), (1, 2, 8))
    assert [binary.warps for ((binary, _),) in built] == [1, 2, 8]


def test_an_interrupt_ends_the_builds_at_once(toolchain, tmp_path):
    started = tmp_path / "started"

    def interrupt():
        for _ in range(3000):
            if started.exists():
                return signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.01)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        toolchain.build([simple(first=f"import time; open({str(started)!r}, 'w').close(); time.sleep(60)")], 90)
    signal.signal(signal.SIGUSR1, before)
    assert toolchain.build([simple()], 90)[0][0].cubin
    assert time.monotonic() - start < 50
