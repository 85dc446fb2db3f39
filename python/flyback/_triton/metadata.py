"""Reads what the launch of a compiled kernel needs."""

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from flyback._core import TritonBinary
from flyback._triton.descriptors import Descriptor, descriptor_forms
from flyback._triton.installation import NotUnderstoodError, UnexportableError, module

# In the order of their hidden pointers.
_SCRATCH_KINDS = ("global_scratch", "profile_scratch")
_UNDERSTOOD = {
    "cluster_dims",
    "launch_cooperative_grid",
    "launch_pdl",
    "name",
    "num_ctas",
    "num_warps",
    "shared",
    "target",
    "tensordesc_meta",
    "tmem_size",
    "warp_size",
    *(f"{kind}_{fact}" for kind in _SCRATCH_KINDS for fact in ("size", "align")),
}


def binary_of(compiled: Any, descriptors: Sequence[Descriptor], capability: int) -> TritonBinary:
    metadata = compiled.metadata._asdict()
    if metadata.get("profile_scratch_size"):
        raise UnexportableError("is instrumented, and needs memory that only Triton's profiler supplies")
    _check_understood(metadata)

    binary = TritonBinary()
    binary.name = metadata["name"]
    binary.cubin = compiled.asm["cubin"]
    ptx = compiled.asm.get("ptx", "")
    binary.needs_exact_chip = not re.search(rf"^\.target sm_{capability}\b", ptx, re.MULTILINE)
    binary.ptx = "" if binary.needs_exact_chip else ptx
    binary.warps = metadata["num_warps"]  # Warp specialisation raises it above the option.
    binary.shared_bytes = metadata["shared"]
    binary.tensor_memory_columns = metadata.get("tmem_size") or 0
    if metadata["num_ctas"] > 1:
        binary.cluster = list(metadata.get("cluster_dims", (metadata["num_ctas"], 1, 1)))
    binary.is_cooperative = bool(metadata.get("launch_cooperative_grid"))
    binary.starts_early = bool(metadata.get("launch_pdl"))
    scratch = [kind for kind in _SCRATCH_KINDS if f"{kind}_size" in metadata]
    binary.scratch_bytes = [metadata[f"{kind}_size"] or 0 for kind in scratch]
    binary.scratch_alignment = max([1, *(metadata[f"{kind}_align"] or 1 for kind in scratch)])
    binary.descriptors = descriptor_forms(descriptors, metadata)
    return binary


def _check_understood(metadata: Mapping[str, Any]) -> None:
    """Each release adds metadata, most of it for the compiler. What matters is what Triton's own launcher reads."""
    for key, value in metadata.items():
        if value and key not in _UNDERSTOOD and key in _read_by_launcher():
            raise NotUnderstoodError(f"its launch depends on {key}={value!r}")


@functools.cache
def _read_by_launcher() -> frozenset[str]:
    readers = (
        module("triton.backends.driver"),
        module("triton.backends.nvidia.driver"),
        module("triton.backends.nvidia.compiler").CUDABackend.pack_metadata,
        module("triton.compiler").CompiledKernel,
    )
    source = "\n".join(map(inspect.getsource, readers))
    return frozenset(re.findall(r"""\bmetadata(?:\.|, ["'])(\w+)""", source))
