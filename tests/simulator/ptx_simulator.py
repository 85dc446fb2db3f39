"""Builds the simulator, compiles CUDA C++ to PTX, and launches one kernel on CPU memory."""

import ctypes
import fcntl
import functools
import hashlib
import os
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc

from flyback import _core

SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[1] / "build" / "simulator"
MOST_MAP_DIMS = 5


class KernelFault(Exception):
    """A kernel, or its launch, did what the hardware does not allow."""


class Buffer(ctypes.Structure):
    """Global memory that a launch may touch."""

    _fields_ = (("start", ctypes.c_uint64), ("bytes", ctypes.c_uint64), ("is_written", ctypes.c_uint64))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("cluster", ctypes.c_uint32 * 3),
        ("threads", ctypes.c_uint32),
        ("shared_bytes", ctypes.c_uint32),
        ("starts_early", ctypes.c_uint32),
        ("seed", ctypes.c_uint32),
        ("buffers", ctypes.POINTER(Buffer)),
        ("buffer_count", ctypes.c_uint64),
        ("arguments", ctypes.c_char_p),
        ("argument_bytes", ctypes.POINTER(ctypes.c_uint64)),
        ("argument_count", ctypes.c_uint64),
    )


class Shape(NamedTuple):
    """Of a launch. The grid counts blocks."""

    grid: tuple = (1, 1, 1)
    cluster: tuple = (1, 1, 1)
    threads: int = 32
    shared_bytes: int = 0
    starts_early: bool = False


def _cached(key, suffix, write):
    """The file for this key. Only one process makes it, and the others wait."""
    CACHE.mkdir(parents=True, exist_ok=True)
    path = CACHE / (hashlib.sha256(repr(key).encode()).hexdigest()[:20] + suffix)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            write(path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
    return path


@functools.cache
def _simulate():
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", "-ffp-contract=off", "-shared", "-fPIC"]
    command += ["-fno-semantic-interposition", "-xc++", "-"]
    texts = [path.read_text() for path in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])]
    # As one unit, which reads the standard headers once.
    unit = "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob("*.cpp")))
    build = lambda path: subprocess.run([*command, "-o", path], input=unit, text=True, check=True)
    simulate = ctypes.CDLL(str(_cached((command, texts), ".so", build))).simulate
    simulate.argtypes = ctypes.c_char_p, ctypes.c_char_p, ctypes.POINTER(_Launch)
    simulate.restype = ctypes.c_char_p
    return simulate


def _fetched(measure, fetch, program):
    text = bytes(measure(program)[1])
    fetch(program, text)
    return text.rstrip(b"\0").decode()


def compile_to_ptx(source, headers=None):
    """The PTX's file, with the options of src/toolchain/cuda_compiler.cpp. `headers` replace flyback's own, by name."""
    headers = _core.kernel_headers(_core.Device.Cuda) | (headers or {})
    version = tuple(nvrtc.nvrtcVersion()[1:])
    options = [b"--gpu-architecture=compute_90a", b"-std=c++17", b"--fmad=false"]
    options += [option for since, option in [((12, 4), b"--minimal"), ((12, 9), b"--no-cache")] if version >= since]

    def write(path):
        names, texts = ([text.encode() for text in part] for part in (headers, headers.values()))
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(names), texts, names)
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise RuntimeError(_fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program))
            path.write_text(_fetched(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program))
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return _cached((source, headers, version, options), ".ptx", write)


def tensor_map(base, element_bytes, sizes, byte_strides, box, swizzle_span):
    """A kernel's argument, under the rules of cuTensorMapEncodeTiled. Dims are outermost first, as in a plan."""
    row_bytes = box[-1] * element_bytes
    rules = {
        "from 1 to 5 dims": 1 <= len(sizes) == len(box) == len(byte_strides) + 1 <= MOST_MAP_DIMS,
        "a base that is aligned to 16 bytes": base % 16 == 0,
        "sizes from 1 to 2^31 - 1": all(0 < size < 2**31 for size in sizes),
        "strides that are multiples of 16 below 2^40": all(it % 16 == 0 and 0 <= it < 2**40 for it in byte_strides),
        "a box whose sides are from 1 to 256": all(0 < side <= 256 for side in box),
        "a box whose rows are a multiple of 16 bytes": row_bytes % 16 == 0,
        # The hardware also takes shorter rows, which are not simulated.
        "a box whose rows are as long as its swizzle": swizzle_span in (16, row_bytes),
    }
    for need, holds in rules.items():
        if not holds:
            raise KernelFault(f"a tensor map needs {need}: sizes {sizes}, strides {byte_strides}, box {box}")
    inner_first = lambda dims: [*reversed(dims), *[0] * (MOST_MAP_DIMS - len(dims))]
    dims = *inner_first(sizes), *inner_first(box), *inner_first([*byte_strides, element_bytes])
    return struct.pack("<Q4s3I5I5I5Q24x", base, b"tmap", len(sizes), element_bytes, swizzle_span, *dims)


def launch(ptx, name, shape, arguments, buffers, seed=0):
    """`ptx` is a file, and `arguments` has the bytes of each."""
    described = _Launch(
        *shape,
        seed,
        (Buffer * len(buffers))(*buffers),
        len(buffers),
        b"".join(arguments),
        (ctypes.c_uint64 * len(arguments))(*map(len, arguments)),
        len(arguments),
    )
    if message := _simulate()(ptx.read_bytes(), name.encode(), described):
        raise KernelFault(f"{name}: {message.decode()}\nThe seed is {seed}, and the PTX is {ptx}")
