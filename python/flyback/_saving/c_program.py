"""A C++ or CUDA kernel with a main(), and the command that builds and runs it."""

from importlib import resources

from flyback import _core
from flyback._saving.samples import Address, Sample, Scalar, Value
from flyback._saving.text import bracketed

_HARNESS = "flyback/sample.h"

# The flags in src/toolchain/host_compiler.cpp that bear on results or speed.
_HOST_FLAGS = (
    "-std=c++17 -O2 -Wno-psabi -ffp-contract=off -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math "
    "-fno-stack-protector"
)
_AVX2_FLAGS = "-mavx2 -mfma -mf16c -mbmi2"
_ISA_FLAGS = {
    "portable": "",
    "avx2": _AVX2_FLAGS,
    "avx512": f"{_AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl",
}


def suffix(sample: Sample) -> str:
    return ".cu" if sample.is_on_gpu else ".cpp"


def command(sample: Sample, stem: str) -> str:
    files = f"-I. {stem}{suffix(sample)} -o {stem}"
    if sample.is_on_gpu:
        chip = "90a" if sample.target == "sm_90" else sample.target.removeprefix("sm_")
        words = ["nvcc -std=c++17 --fmad=false", f"-gencode arch=compute_{chip},code=sm_{chip}", files]
    else:
        words = ["g++", _HOST_FLAGS, _ISA_FLAGS[sample.target], "-fopenmp", files]
        if level := _core.libmvec_level():
            words.append(f"-DFLYBACK_LIBMVEC={level} -lmvec")
    return " ".join([*filter(None, words), f"&& ./{stem}"])


def headers(sample: Sample) -> dict[str, str]:
    harness = resources.files("flyback._saving").joinpath("sample.h").read_text(encoding="utf-8")
    return _core.kernel_headers(_core.Device.Cuda if sample.is_on_gpu else _core.Device.Cpu) | {_HARNESS: harness}


def program(sample: Sample) -> str:
    lines = ["", "int main() {", "  using namespace sample;", "  Launch launch;"]
    for number, tensor in sample.tensors.items():
        role = "input" if not tensor.is_written else "output" if tensor.is_fresh else "updated"
        elements = " * ".join(map(str, tensor.shape)) if tensor.elements < 2**31 else tensor.elements
        lines.append(f"  const Tensor b{number} = launch.{role}(Type::{tensor.type.in_c}, {elements});")
    arguments = [_argument(sample.arguments[position]) for position in sample.passed]
    lines.append(bracketed("launch.arguments = {", arguments, "};", "  "))
    if sample.is_on_gpu:
        settings = {"blocks": f"dim3{sample.grid}", "threads": str(sample.threads)}
        if sample.shared_bytes:
            settings["shared_bytes"] = str(sample.shared_bytes)
        if max(sample.cluster) > 1:
            settings["cluster"] = f"dim3{sample.cluster}"
        if sample.starts_early:
            settings["starts_early"] = "true"
    else:
        settings = {"items": str(sample.grid[0]), "grain": str(sample.grain)}
        if sample.scratch_bytes:
            settings["scratch_bytes"] = str(sample.scratch_bytes)
    lines += [f"  launch.{name} = {value};" for name, value in settings.items()]
    lines += [f"  launch.time({sample.name});", "}", ""]
    return f'#include "{_HARNESS}"\n\n' + sample.code + "\n".join(lines)


def _argument(value: Value) -> str:
    if isinstance(value, Address) and value.box:
        lists = ", ".join("{" + ", ".join(map(str, each)) + "}" for each in (value.sizes, value.strides, value.box))
        return f"launch.map(b{value.tensor}, {value.offset}, {lists})"
    if isinstance(value, Address):
        return f"b{value.tensor}.at({value.offset})"
    if isinstance(value, Scalar):
        return f"scalar(Type::{value.type.in_c}, {value.value})"
    return str(value)
