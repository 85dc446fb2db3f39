"""The adapter to Triton: the only code that names anything private of Triton's.

It tests for features, never for version numbers. Importing it imports neither Triton nor PyTorch.
"""

from flyback._triton.autotuners import cached_config, configs_of, has_hooks, last_config
from flyback._triton.building import build, changed_global
from flyback._triton.descriptors import Descriptor, descriptor_api, host_descriptor
from flyback._triton.driver import without_gpu
from flyback._triton.installation import identity, is_installed, version
from flyback._triton.kernels import Formal, formals, jit_cache_size, jit_function, name_of, parameter_names, source_of
from flyback._triton.private_builds import SETTINGS_FOR_PRIVATE_BUILDS, skip_hashing_itself, steers_builds

__all__ = [
    "SETTINGS_FOR_PRIVATE_BUILDS",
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
    "identity",
    "is_installed",
    "jit_cache_size",
    "jit_function",
    "last_config",
    "name_of",
    "parameter_names",
    "skip_hashing_itself",
    "source_of",
    "steers_builds",
    "version",
    "without_gpu",
]
