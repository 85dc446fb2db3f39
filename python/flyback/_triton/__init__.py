"""The adapter to Triton: the only code that names anything private of Triton's.

It tests for features, never for version numbers. Importing it imports neither Triton nor PyTorch.
"""

from flyback._triton.autotuners import cached_config, configs_of, has_hooks, last_config
from flyback._triton.building import build, changed_global
from flyback._triton.descriptors import Descriptor, descriptor_api, host_descriptor
from flyback._triton.driver import without_gpu
from flyback._triton.installation import is_installed, version
from flyback._triton.kernels import Formal, formals, jit_cache_size, jit_function, name_of, parameter_names, source_of

__all__ = [
    "Descriptor",
    "Formal",
    "build",
    "cached_config",
    "changed_global",
    "configs_of",
    "descriptor_api",
    "formals",
    "has_hooks",
    "host_descriptor",
    "is_installed",
    "jit_cache_size",
    "jit_function",
    "last_config",
    "name_of",
    "parameter_names",
    "source_of",
    "version",
    "without_gpu",
]
