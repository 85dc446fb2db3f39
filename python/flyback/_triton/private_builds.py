"""Sets Triton up in a process of flyback's own, where the user's settings must not reach and its cache is not kept."""

from flyback._triton.installation import module

SETTINGS_FOR_PRIVATE_BUILDS = {"TRITON_DISABLE_LINE_INFO": "1"}  # which would hold this machine's paths
_PREFIXES = ("TRITON_", "MLIR_", "LLVM_", "NVPTX_", "PTXAS_", "DISABLE_", "USE_IR_LOC", "USE_TTGIR_LOC", "ENABLE_")
_TOOLS = ("TRITON_PTXAS", "TRITON_LIBDEVICE_PATH")


def steers_builds(variable: str) -> bool:
    """Those that say where a tool is do not count: Triton may have been packaged without it."""
    return variable.startswith(_PREFIXES) and not variable.startswith(_TOOLS)


def skip_hashing_itself() -> None:
    """For the keys of its cache, Triton reads all of its library: hundreds of megabytes."""
    for name in ("triton.compiler.compiler", "triton.runtime.cache"):
        if hasattr(module(name), "triton_key"):
            module(name).triton_key = lambda: ""
