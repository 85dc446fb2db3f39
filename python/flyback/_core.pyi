import enum
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flyback._saving.plan import Plan

class Error(RuntimeError): ...
class InputError(Error): ...
class FallbackError(InputError): ...
class ToolchainError(Error): ...
class InternalError(Error): ...

class DType(enum.Enum):
    Bool = 0
    UInt8 = 1
    Int8 = 2
    Int16 = 3
    Int32 = 4
    Int64 = 5
    Float16 = 6
    BFloat16 = 7
    Float32 = 8
    Float64 = 9
    UInt16 = 10
    UInt32 = 11
    UInt64 = 12
    Float8E4M3 = 13
    Float8E5M2 = 14
    Other = 15

class Device(enum.Enum):
    Cpu = 0
    Cuda = 1
    Other = 2

class Expr:
    def __init__(self, value: int, /) -> None: ...
    @property
    def constant(self) -> int | None: ...
    @property
    def low(self) -> int: ...
    @property
    def hint(self) -> int: ...
    @property
    def symbol(self) -> int | None:
        """Its id, if it is a bare symbol."""
    def evaluate(self, symbol_values: dict[int, int], /) -> int:
        """A symbol whose id is left out is at its hint."""
    def __add__(self, other: Expr, /) -> Expr: ...
    def __sub__(self, other: Expr, /) -> Expr: ...
    def __mul__(self, other: Expr, /) -> Expr: ...
    def __floordiv__(self, other: Expr, /) -> Expr: ...
    def __mod__(self, other: Expr, /) -> Expr: ...
    def ceil_div(self, other: Expr, /) -> Expr: ...
    def min(self, other: Expr, /) -> Expr: ...
    def max(self, other: Expr, /) -> Expr: ...

class ValueRef:
    @property
    def value(self) -> int: ...

class Slot:
    def __init__(self, index: int, /) -> None: ...

class AtenGraph:
    allow_tf32: bool
    allow_tf32_convolution: bool
    float8_saturates: bool
    may_call_cudnn: bool
    is_backward: bool
    versioned_inputs: list[int]
    deterministic: bool
    default_dtype: DType
    @property
    def symbol_count(self) -> int: ...
    def add_symbol(self, low: int | None, high: int | None, hint: int) -> Expr: ...
    def add_tensor(
        self,
        dtype: DType,
        device: Device,
        sizes: Sequence[int | Expr],
        strides: Sequence[int | Expr],
        offset: int | Expr,
        storage: int,
        /,
    ) -> ValueRef: ...
    def add_integer(self, integer: int | Expr, /) -> ValueRef: ...
    def add_object(self) -> ValueRef: ...
    def add_none(self) -> ValueRef: ...
    def add_input(self, value: ValueRef, /) -> None: ...
    def add_node(
        self, op: str, names: Sequence[str], arguments: list[Any], results: Sequence[ValueRef], mutates: bool, /
    ) -> None: ...
    def add_function(self, node: int, function: AtenGraph, /) -> None: ...
    def mark_user_kernel(self, node: int, launch: Any, /) -> None: ...
    def donate(self, input: int, /) -> None: ...
    def mark_view_of_input(self, output: int, input: int, /) -> None: ...
    def add_output(self, output: int | Expr | ValueRef | None) -> None: ...

class ParameterKind(enum.Enum):
    Pointer = 0
    Size = 1
    Real = 5
    Map = 6

class Parameter:
    """What a kernel assumes of one run-time argument."""

    kind: ParameterKind
    dtype: DType
    written: bool
    multiple_of_16: bool
    equal_to_1: bool
    fits_32_bits: bool
    def __init__(
        self,
        kind: ParameterKind,
        dtype: DType,
        written: bool = False,
        multiple_of_16: bool = False,
        equal_to_1: bool = False,
        fits_32_bits: bool = False,
    ) -> None: ...
    @property
    def passed_bytes(self) -> int: ...

class DescriptorPassing(enum.Enum):
    MapAlone = 0
    MapAndLayout = 1
    Address = 2

class DescriptorForm:
    passing: DescriptorPassing
    box: list[int]
    element_type: int
    swizzle: int
    fills_with_nan: bool
    doubles_innermost_size: bool
    flags: list[bool]

class TritonBinary:
    name: str
    cubin: bytes
    ptx: str
    warps: int
    shared_bytes: int
    cluster: list[int]
    is_cooperative: bool
    starts_early: bool
    needs_exact_chip: bool
    tensor_memory_columns: int
    scratch_bytes: list[int]
    scratch_alignment: int
    descriptors: list[DescriptorForm]

def usable_processors() -> int: ...
def cubin_parameter_bytes(cubin: bytes, kernel: str, /) -> list[int]: ...

class DeclaredVariant:
    """One variant of a declared kernel. The inputs are added before the outputs."""

    name: str
    grid: list[Expr]
    def add_symbol(self, is_signed: bool, /) -> Expr: ...
    def multiprocessors(self) -> Expr: ...
    def add_tensor(
        self, name: str, dtype: DType, sizes: list[Expr], strides: list[Expr], written: bool, is_output: bool, /
    ) -> None: ...
    def add_scalar(self, name: str, value: Expr, is_real: bool, /) -> None: ...
    def add_argument(
        self,
        name: str,
        kind: ParameterKind,
        *,
        tensor: int = -1,
        value: Expr | None = None,
        annotation: DType | None = None,
        may_align: bool = False,
        may_fold: bool = False,
        may_narrow: bool = False,
        multiple_of_16: bool = False,
        equal_to_1: bool = False,
    ) -> None: ...
    def require(self, margin: Expr, text: str, /) -> None: ...
    def specialisation(self) -> list[Parameter]: ...

class DeclaredPlans:
    def add(self, variant: DeclaredVariant, binary: TritonBinary, capability: int, /) -> None: ...
    def add_to_ask(self, variant: DeclaredVariant, /) -> None: ...
    def __len__(self) -> int: ...

def gpu_capability(target: str | None) -> int:
    """0 for a CPU. With no target, that of this machine's first GPU."""

def write_kernel(
    path: Path,
    producer: str,
    kernel: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    targets: Sequence[tuple[int, DeclaredPlans]],
    /,
) -> None: ...

class ReplayMode(enum.Enum):
    OFF = 0
    ON = 1
    TRIAL = 2

class Templates(enum.Enum):
    WHERE_QUICKER = 0
    ALWAYS = 1
    NEVER = 2

class CompiledGraph:
    _boxed_call: bool
    timings: dict[str, float]
    def __init__(
        self,
        graph: AtenGraph,
        cuda_device: int,
        constants: list[Any],
        callee_of: Callable[[int], tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]],
        target: str | None,
        refuse_fallbacks: bool,
        autotune: bool = False,
        replay: ReplayMode = ...,
        triton: Any = None,
        templates: Templates = ...,
    ) -> None: ...
    def __call__(self, inputs: list[Any], /) -> list[Any]: ...
    def call_unboxed(self, *inputs: Any) -> list[Any]: ...
    @property
    def runnable(self) -> bool: ...
    @property
    def runs(self) -> int: ...
    def pass_timings(self) -> list[tuple[str, float]]: ...
    def plan(self) -> Plan:
        """The plan for the inputs that the graph was traced with."""
    def kernels(self) -> list[tuple[str, str, bytes]]:
        """The name, source and binary of each distinct kernel."""
    def launches(self) -> list[tuple[int, list[int], str, list[str], float, float]]:
        """The kernel, nodes, schedule and refusals to fuse of each launch."""
    def replays(self) -> list[str]:
        """Each stretch that can be a CUDA graph, or why there is none. Empty with no work on a GPU."""
    def launch_times(self) -> list[float | None]: ...
    def library_calls(self) -> list[tuple[int, str, str]]:
        """Nodes, each with its library."""
    def fallbacks(self) -> list[tuple[int, str]]:
        """Nodes, each with the reason."""

class BundleWriter:
    def __init__(self, targets: Sequence[str], triton: Any = None) -> None: ...
    def add_storage(self, address: int, size: int, is_state: bool, /) -> int: ...
    def add_weight(
        self, name: str, dtype: DType, sizes: Sequence[int], strides: Sequence[int], storage: int, offset: int, /
    ) -> int: ...
    def add_graph(self, graph: AtenGraph, weights: Sequence[int], /) -> int: ...
    def write(
        self, path: Path, producer: str, inputs: Sequence[str], outputs: Sequence[str], signature: str, /
    ) -> list[tuple[int, int, str]]:
        """The graph, node and reason of each op that needs PyTorch. If there is any, nothing is written."""

class Kernel:
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

class LoadedModel:
    @property
    def signature(self) -> str: ...

class LoadedInstance:
    def __init__(self, model: LoadedModel, integer_outputs: Sequence[bool], /) -> None: ...
    @property
    def device(self) -> str: ...
    def run(self, inputs: list[Any], /) -> list[Any]: ...
    def seed(self, seed: int, /) -> None: ...
    def reset(self) -> None: ...

class Router:
    def __init__(
        self,
        inputs: int,
        outputs: int,
        bundle: Path | None,
        jit_plans: DeclaredPlans | None,
        launch_jit: Callable[[int, list[Any]], list[Any] | None],
        on_cpu: bool,
    ) -> None: ...
    def install(self, op: str, overload: str, takes_out: bool, /) -> bool: ...
    def uninstall(self) -> None: ...
    def route(self, arguments: list[Any], /) -> list[Any] | None: ...
    def why_declined(
        self, arguments: list[Any], storages: Sequence[int | None], target: str | None, usual_device: int
    ) -> str | None: ...
    def counts(self) -> dict[str, int]: ...
    def close_jit_route(self) -> None: ...

def with_numbers_as_tensors(call: Callable[[], Any], /) -> Any: ...
def hold_off_overrides(jit_only: bool, change: int, /) -> None: ...
def stats() -> dict[str, int]: ...
def check_target(name: str, /) -> None: ...
def draw_bernoulli(out: Any, probability: float, generator: Any, /) -> bool: ...
def host_isa() -> str: ...
def kernel_headers(device: Device, /) -> dict[str, str]:
    """The text of each header that generated code may include, by name."""

def libmvec_level() -> int: ...
def add_package_folders(folders: Sequence[str], /) -> None: ...
def set_nvrtc_program(program: str, /) -> None: ...
def find_library(names: Sequence[str], what: str, cure: str, /) -> Path: ...
def load_bundle(path: str, device: str | None, verify: bool) -> LoadedModel | Kernel: ...
def describe_bundle(path: Path, verify: bool, /) -> bytes: ...
def libraries_of_bundle(path: Path, /) -> list[tuple[str, int]]:
    """Each target's libraries, with the CUDA release that built its kernels."""

def describe_machine() -> str: ...
def cache_folder() -> Path: ...
def cache_usage() -> tuple[int, int, int]:
    """Entries, bytes, and the limit in bytes."""

def clear_cache() -> None: ...
def load_from_cache(key: str, /) -> bytes | None: ...
def store_in_cache(key: str, value: bytes, /) -> None: ...
def count_graph_cache_hit() -> None: ...
def log(message: str, /) -> None:
    """Prints it if FLYBACK_LOG is 1 or more."""
