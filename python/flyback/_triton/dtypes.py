"""Triton's names for types."""

from flyback._core import DType, Parameter, ParameterKind
from flyback._triton.installation import UnexportableError

# In a signature, and in triton.language.
_NAMES = {
    DType.Bool: ("i1", "int1"),
    DType.Int8: ("i8", "int8"),
    DType.Int16: ("i16", "int16"),
    DType.Int32: ("i32", "int32"),
    DType.Int64: ("i64", "int64"),
    DType.UInt8: ("u8", "uint8"),
    DType.UInt16: ("u16", "uint16"),
    DType.UInt32: ("u32", "uint32"),
    DType.UInt64: ("u64", "uint64"),
    DType.Float8E4M3: ("fp8e4nv", "float8e4nv"),
    DType.Float8E5M2: ("fp8e5", "float8e5"),
    DType.Float16: ("fp16", "float16"),
    DType.BFloat16: ("bf16", "bfloat16"),
    DType.Float32: ("fp32", "float32"),
    DType.Float64: ("fp64", "float64"),
}
_BY_NAME = {name: dtype for dtype, names in _NAMES.items() for name in names} | {"bool": DType.Bool, "u1": DType.Bool}
_NARROWED = {DType.Int64: DType.Int32, DType.UInt64: DType.UInt32}


def type_name(dtype: DType, argument: str) -> str:
    if dtype not in _NAMES:
        raise UnexportableError(f"is given a dtype for '{argument}' that flyback cannot pass to Triton")
    return _NAMES[dtype][0]


def annotated_dtype(annotation: str) -> DType | None:
    """By version and by how it was written, an annotation reads ``i64``, ``tl.int64`` or ``triton.language.int64``."""
    return _BY_NAME.get(annotation.rpartition(".")[2])


def passed_dtype(scalar: Parameter) -> DType:
    is_narrow = scalar.kind == ParameterKind.Size and scalar.fits_32_bits
    return _NARROWED.get(scalar.dtype, scalar.dtype) if is_narrow else scalar.dtype


def element_bytes(dtype: DType) -> int:
    return Parameter(ParameterKind.Real, dtype).passed_bytes
