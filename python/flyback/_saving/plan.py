"""A plan as plain data. src/bindings/plan_description.cpp fills these in, and src/plan/plan.h says what they mean."""

from __future__ import annotations

from typing import Literal, NamedTuple

from flyback._core import Device, DType, Expr


class Layout(NamedTuple):
    sizes: list[Expr]
    strides: list[Expr]
    offset: Expr


class Buffer(NamedTuple):
    dtype: DType
    device: Device
    layout: Layout


class TensorRef(NamedTuple):
    buffer: int
    layout: Layout


class ObjectRef(NamedTuple):
    buffer: int


Operand = TensorRef | Expr | ObjectRef | None


class Binding(NamedTuple):
    kind: Literal["ignored", "tensor", "integer", "object", "real"]
    buffer: int
    integer: Expr


class Parameter(NamedTuple):
    kind: Literal["pointer", "size", "scalar", "reach", "faults", "real", "map"]
    dtype: DType
    written: bool
    passed_bytes: int  # 0 if a launch leaves it out
    multiple_of_16: bool


class Formal(NamedTuple):
    name: str
    parameter: Parameter
    block: list[int]  # of a map
    argument: int  # its place in Launch.arguments


class TritonForm(NamedTuple):
    formals: list[Formal]
    warps: int
    stages: int
    asserts: bool


class KernelCode(NamedTuple):
    name: str
    device: Device
    source: str
    parameters: list[Parameter]
    block_threads: int
    shared_bytes: int
    cluster: list[int]
    is_cooperative: bool
    starts_early: bool
    triton: TritonForm | None  # of a kernel that flyback wrote in Triton
    is_users: bool


class Allocate(NamedTuple):
    buffer: int


class Reuse(NamedTuple):
    buffer: int
    source: int


class Release(NamedTuple):
    buffer: int


class Argument(NamedTuple):
    buffer: int  # or -1
    value: Expr  # with a buffer, the offset in elements


class TensorMap(NamedTuple):
    sizes: list[Expr]
    byte_strides: list[Expr]  # of all but the innermost dim
    box: list[int]


class Launch(NamedTuple):
    kernel: int
    arguments: list[Argument]
    grid: list[Expr]  # on the CPU, the first is the number of work items
    grain: Expr
    scratch_bytes: Expr
    maps: list[TensorMap]


class MatMul(NamedTuple):
    out: TensorRef
    a: TensorRef
    b: TensorRef
    bias: TensorRef | None
    allow_tf32: bool


class HostCall(NamedTuple):
    callee: int
    op: str
    operands: list[Operand]
    results: list[Binding]
    reserves_random: bool


Step = Allocate | Reuse | Release | Launch | MatMul | HostCall


class Plan(NamedTuple):
    symbol_count: int
    multiprocessors_symbol: int  # or -1
    buffers: list[Buffer]
    inputs: list[Binding]
    kernels: list[KernelCode]
    steps: list[Step]
    outputs: list[Operand]
    target: str  # as "sm_90", or "" with no GPU
    isa: str
