"""One launch of a kernel at the traced sizes, in plain numbers."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from flyback._core import Device, DType
from flyback._saving.plan import Allocate, HostCall, Launch, MatMul, Plan, Reuse, TritonForm

# The seed, the offset, and "not captured". Triton's JIT types an integer by its value, so the first two need 64 bits.
_RANDOM_STREAM = (0x5EED_5EED_5EED, 1 << 32, -1)


class Type(NamedTuple):
    in_c: str
    in_torch: str
    bytes: int
    is_float: bool = False


_TYPES = {
    DType.Bool: Type("boolean", "bool", 1),
    DType.UInt8: Type("u8", "uint8", 1),
    DType.Int8: Type("i8", "int8", 1),
    DType.Int16: Type("i16", "int16", 2),
    DType.Int32: Type("i32", "int32", 4),
    DType.Int64: Type("i64", "int64", 8),
    DType.Float16: Type("f16", "float16", 2, True),
    DType.BFloat16: Type("bf16", "bfloat16", 2, True),
    DType.Float32: Type("f32", "float32", 4, True),
    DType.Float8E4M3: Type("f8e4m3", "float8_e4m3fn", 1, True),
    DType.Float8E5M2: Type("f8e5m2", "float8_e5m2", 1, True),
    DType.Float64: Type("f64", "float64", 8, True),
}


@dataclass(frozen=True)
class Tensor:
    type: Type
    shape: tuple[int, ...]  # in the order of memory, or flat if it has gaps
    is_written: bool
    is_fresh: bool  # nothing was in it before this launch

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Address(NamedTuple):
    tensor: int  # in Sample.tensors
    offset: int
    sizes: tuple[int, ...] = ()  # of a tensor map
    strides: tuple[int, ...] = ()
    box: tuple[int, ...] = ()


class Scalar(NamedTuple):
    """The element of a CPU tensor, by value."""

    type: Type
    value: float


class FaultWord(NamedTuple):
    pass


Value = Address | Scalar | FaultWord | int | float


class Formal(NamedTuple):
    name: str
    argument: int
    block: tuple[int, ...]


class TritonCall(NamedTuple):
    formals: list[Formal]
    warps: int
    stages: int
    asserts: bool


@dataclass(frozen=True)
class Sample:
    name: str
    code: str
    target: str  # a GPU such as "sm_90", or a CPU's instruction set
    is_on_gpu: bool
    tensors: dict[int, Tensor]  # by the first argument that points into each
    arguments: list[Value]
    passed: list[int]  # the arguments that a launch does not leave out
    grid: tuple[int, ...]
    grain: int
    scratch_bytes: int
    threads: int
    shared_bytes: int
    cluster: tuple[int, ...]
    starts_early: bool
    triton: TritonCall | None


def samples_of(plan: Plan) -> Iterator[Sample | None]:
    """One for each launch: None for that of a user's kernel."""
    symbols: dict[int, int] = {}
    fresh: set[int] = set()
    for step in plan.steps:
        if isinstance(step, Allocate | Reuse):
            fresh.add(step.buffer)
        elif isinstance(step, MatMul):
            fresh.discard(step.out.buffer)
        elif isinstance(step, HostCall) and step.reserves_random:
            for result, value in zip(step.results, _RANDOM_STREAM, strict=True):
                if result.integer.symbol is not None:
                    symbols[result.integer.symbol] = value
        elif isinstance(step, Launch):
            yield None if plan.kernels[step.kernel].is_users else _sample(plan, step, symbols, fresh)
            fresh -= {argument.buffer for argument in step.arguments}


def _sample(plan: Plan, launch: Launch, symbols: dict[int, int], fresh: set[int]) -> Sample:
    kernel = plan.kernels[launch.kernel]
    pairs = list(zip(kernel.parameters, launch.arguments, strict=True))
    written = {argument.buffer for parameter, argument in pairs if parameter.written}
    maps = iter(launch.maps)
    numbers: dict[int, int] = {}
    tensors: dict[int, Tensor] = {}
    arguments: list[Value] = []
    for position, (parameter, (buffer, expression)) in enumerate(pairs):
        value = expression.evaluate(symbols)
        if parameter.kind in ("pointer", "map"):
            number = numbers.setdefault(buffer, position)
            if number == position:
                dtype, _, layout = plan.buffers[buffer]
                dims = [
                    (stride.evaluate(symbols), size.evaluate(symbols))
                    for stride, size in zip(layout.strides, layout.sizes, strict=True)
                ]
                tensors[number] = Tensor(_TYPES[dtype], _shape(dims), buffer in written, buffer in fresh)
            address = Address(number, value)
            if parameter.kind == "map":
                sizes, byte_strides, box = next(maps)
                address = address._replace(
                    sizes=tuple(size.evaluate(symbols) for size in sizes),
                    strides=(*(each.evaluate(symbols) // _TYPES[parameter.dtype].bytes for each in byte_strides), 1),
                    box=tuple(box),
                )
            arguments.append(address)
        elif parameter.kind == "scalar":
            element = _TYPES[parameter.dtype]
            arguments.append(Scalar(element, 0.5 if element.is_float else 1))
        elif parameter.kind == "faults":
            arguments.append(FaultWord())
        else:
            arguments.append(struct.unpack("d", struct.pack("q", value))[0] if parameter.kind == "real" else value)
    is_on_gpu = kernel.device == Device.Cuda
    return Sample(
        name=kernel.name,
        code=kernel.source,
        target=plan.target if is_on_gpu else plan.isa,
        is_on_gpu=is_on_gpu,
        tensors=tensors,
        arguments=arguments,
        passed=[position for position, parameter in enumerate(kernel.parameters) if parameter.passed_bytes],
        grid=tuple(blocks.evaluate(symbols) for blocks in launch.grid),
        grain=launch.grain.evaluate(symbols),
        scratch_bytes=launch.scratch_bytes.evaluate(symbols),
        threads=kernel.block_threads,
        shared_bytes=kernel.shared_bytes,
        cluster=tuple(kernel.cluster),
        starts_early=kernel.starts_early,
        triton=kernel.triton and _triton_call(kernel.triton),
    )


def _shape(dims: list[tuple[int, int]]) -> tuple[int, ...]:
    """A contiguous shape for the memory that these strides and sizes span."""
    if any(size == 0 for _, size in dims):
        return (0,)
    span = 1 + sum(stride * (size - 1) for stride, size in dims)
    shape = tuple(size for _, size in sorted(dims, key=lambda dim: -dim[0]))
    return shape if shape and math.prod(shape) == span else (span,)


def _triton_call(form: TritonForm) -> TritonCall:
    formals = [Formal(formal.name, formal.argument, tuple(formal.block)) for formal in form.formals]
    return TritonCall(formals, form.warps, form.stages, form.asserts)
