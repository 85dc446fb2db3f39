"""Reads what ``triton.autotune`` knows. A kernel without it has no configs."""

from collections.abc import Mapping
from typing import Any

from flyback._triton.kernels import jit_function, parameter_names

# A config's constants and options, by name.
Settings = dict[str, Any]


def configs_of(kernel: Any) -> list[Settings]:
    return [config.all_kwargs() for config in getattr(kernel, "configs", ())]


def has_hooks(kernel: Any) -> bool:
    """Whether Python of the user's runs before a launch."""
    hooks = [config.pre_hook for config in getattr(kernel, "configs", ())]
    return any([*hooks, *getattr(jit_function(kernel), "pre_run_hooks", ())])


def cached_config(autotuner: Any, values: Mapping[str, Any], dtypes: Mapping[str, Any]) -> Settings | None:
    """The choice for a call with these arguments, whose tensors have `dtypes`."""
    names = parameter_names(jit_function(autotuner))
    key = [values[name] for name in autotuner.keys if name in names and name in values]
    if not all(isinstance(value, (int, float, str)) for value in key):
        return None
    return _settings(autotuner.cache.get((*key, *(str(dtypes[name]) for name in names if name in dtypes))))


def last_config(autotuner: Any) -> Settings | None:
    """That of the latest call."""
    return _settings(autotuner.best_config)


def _settings(config: Any) -> Settings | None:
    return None if config is None else dict(config.all_kwargs())
