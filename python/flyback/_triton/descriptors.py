"""Host-side TMA descriptors, in each form that Triton has given them."""

import dataclasses
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from flyback._core import DescriptorForm, DescriptorPassing, DType, InputError, Parameter
from flyback._triton.dtypes import element_bytes, type_name
from flyback._triton.installation import NotUnderstoodError, UnexportableError, module, version

_STABLE_MODULE = "triton.tools.tensor_descriptor"
_FIRST_CAPABILITY_WITH_TMA = 90
_LARGEST_BOX_SIDE = 256
_FLOATS_WITH_NAN_FILL = (DType.Float16, DType.BFloat16, DType.Float32, DType.Float64)

# The values of CUtensorMapDataType and CUtensorMapSwizzle.
_UNSIGNED_TYPE_BY_BYTES = {1: 0, 2: 1, 4: 2}
_SWIZZLE_BY_BYTES = {32: 1, 64: 2, 128: 3}
# Triton reports the device's numbers for types, and these three differ from the driver's.
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}
_UNDERSTOOD_METADATA = {"swizzle", "elem_size", "elem_type", "block_size", "fp4_padded"}


class Descriptor(NamedTuple):
    """A host-side TMA descriptor, as an argument."""

    parameter: Parameter
    block: tuple[int, ...]
    padding: str = "zero"


def descriptor_api() -> Literal["stable", "experimental"] | None:
    core = module("triton.language.core")
    if importlib.util.find_spec(_STABLE_MODULE):
        return "stable"
    return "experimental" if hasattr(core, "nv_tma_desc_type") else None


def _stable_fields() -> set[str]:
    return {field.name for field in dataclasses.fields(module(_STABLE_MODULE).TensorDescriptor)}


def _can_pad_with_nan() -> bool:
    return descriptor_api() == "stable" and "padding" in _stable_fields()


def descriptor_type(descriptor: Descriptor, name: str, capability: int) -> str:
    """Its type in a signature."""
    parameter, block, padding = descriptor
    element, api = type_name(parameter.dtype, name), descriptor_api()

    def require(condition: bool, what: str) -> None:
        if not condition:
            raise UnexportableError(f"takes the descriptor '{name}', which needs {what}")

    newer = f"a Triton newer than {version()}"
    require(api is not None, f"{newer}: this one has no host-side descriptors")
    require(len(block) > 0 and all(side > 0 and side.bit_count() == 1 for side in block), "a block of powers of 2")
    require(padding in ("zero", "nan"), f"the padding 'zero' or 'nan', not {padding!r}")
    if padding == "nan":
        require(_can_pad_with_nan(), f"{newer} to pad with NaN")
        require(parameter.dtype in _FLOATS_WITH_NAN_FILL, "floats of 16 bits or more to pad with NaN")
    row_bytes = block[-1] * element_bytes(parameter.dtype)
    if api == "stable":
        require(row_bytes >= 16, "a block whose last side is at least 16 bytes")
        return f"tensordesc<{element}{list(block)}>"
    require(capability >= _FIRST_CAPABILITY_WITH_TMA, f"{newer} for sm_{capability}, a GPU with no TMA")
    require(len(block) <= 2, f"{newer} for more than 2 dimensions")
    require(element_bytes(parameter.dtype) in _UNSIGNED_TYPE_BY_BYTES, f"{newer} for elements of 8 bytes")
    require(row_bytes >= min(_SWIZZLE_BY_BYTES), f"{newer} for a block whose last side is under 32 bytes")
    require(block[0] <= _LARGEST_BOX_SIDE, f"{newer} for a block whose first side is over {_LARGEST_BOX_SIDE}")
    return "nvTmaDesc"


def descriptor_forms(descriptors: Sequence[Descriptor], metadata: Mapping[str, Any]) -> list[DescriptorForm]:
    """How a built kernel takes each of its descriptors."""
    if descriptor_api() == "experimental":
        return [_experimental_form(descriptor) for descriptor in descriptors]
    maps = metadata.get("tensordesc_meta")
    if not maps:
        return [_form_without_tma(descriptor) for descriptor in descriptors]
    if len(maps) != len(descriptors):
        raise NotUnderstoodError(f"it describes {len(maps)} tensor maps for {len(descriptors)} descriptors")
    return [_stable_form(descriptor, each) for descriptor, each in zip(descriptors, maps, strict=True)]


def _experimental_form(descriptor: Descriptor) -> DescriptorForm:
    """Nothing reports the map that the kernel expects: its compiler and its launcher share this convention."""
    size = element_bytes(descriptor.parameter.dtype)
    form = DescriptorForm()
    form.passing = DescriptorPassing.MapAlone
    form.element_type = _UNSIGNED_TYPE_BY_BYTES[size]
    form.box = list(descriptor.block)
    if len(descriptor.block) == 2:
        rows, columns = descriptor.block
        row_bytes = min(columns * size, max(_SWIZZLE_BY_BYTES))
        form.swizzle = _SWIZZLE_BY_BYTES[row_bytes]
        form.box = [rows, row_bytes // size]
    return form


def _stable_form(descriptor: Descriptor, reported: Mapping[str, Any]) -> DescriptorForm:
    if reported.get("is_im2col"):
        raise UnexportableError("takes an im2col descriptor, which flyback cannot export")
    if unknown := [key for key, value in reported.items() if value and key not in _UNDERSTOOD_METADATA]:
        raise NotUnderstoodError(f"it describes a tensor map with {', '.join(unknown)}")
    if reported["elem_size"] != element_bytes(descriptor.parameter.dtype):
        raise NotUnderstoodError(f"it gives a map of {descriptor.parameter.dtype.name} {reported['elem_size']} bytes")
    form = DescriptorForm()
    form.passing = DescriptorPassing.MapAndLayout
    form.box = list(reported["block_size"])
    form.element_type = _DRIVER_TYPES.get(reported["elem_type"], reported["elem_type"])
    form.swizzle = reported["swizzle"]
    form.fills_with_nan = descriptor.padding == "nan"
    form.doubles_innermost_size = bool(reported["fp4_padded"])
    return form


def _form_without_tma(descriptor: Descriptor) -> DescriptorForm:
    flags = {"padding": descriptor.padding == "nan", "round_f32_to_tf32": False}
    form = DescriptorForm()
    form.passing = DescriptorPassing.Address
    form.flags = [value for field, value in flags.items() if field in _stable_fields()]
    return form


def host_descriptor(
    tensor: Any, sizes: Sequence[int], strides: Sequence[int], block: Sequence[int], padding: str = "zero"
) -> Any:
    """The object that a JIT launch takes."""
    api = descriptor_api()
    if api is None:
        raise InputError(f"Triton {version()} has no host-side descriptors")
    if padding != "zero" and not _can_pad_with_nan():
        raise InputError(f"a descriptor of Triton {version()} can pad only with zero")
    if api == "stable":
        padded = {} if padding == "zero" else {"padding": padding}
        return module(_STABLE_MODULE).TensorDescriptor(tensor, list(sizes), list(strides), list(block), **padded)
    if len(sizes) > 2 or list(strides) != [*sizes[1:], 1]:
        raise InputError(
            f"a JIT launch with Triton {version()} takes descriptors only of contiguous 1-D or 2-D tensors"
        )
    experimental = module("triton.tools.experimental_descriptor")
    return experimental.TmaDescKernelParam(tensor.data_ptr(), list(sizes), list(block), tensor.element_size())
