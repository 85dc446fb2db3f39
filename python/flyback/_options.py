"""The options of torch.compile, explain and export."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flyback._core import InputError, ReplayMode

if TYPE_CHECKING:
    from flyback._triton_toolchain import Toolchain

_CHOICES = {
    "codegen": ("cuda", "triton"),
    "fallback": ("allow", "error"),
    "mode": ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "templates": ("where-quicker", "always", "never"),
}


@dataclass(frozen=True)
class Options:
    fallback: str = "allow"
    mode: str = "default"  # PyTorch's names; the two of max-autotune time each kernel's schedules
    codegen: str = "cuda"  # the language of GPU kernels
    templates: str = "where-quicker"  # when Hopper's products and attention take the place of the libraries
    explains: bool = False  # set by explain alone, whose one run must show whether a capture fails

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                raise InputError(f"flyback's option {name!r} cannot be {value!r}; use one of {_quoted(choices)}")

    @property
    def replay(self) -> ReplayMode:
        if self.mode.endswith("no-cudagraphs"):
            return ReplayMode.OFF
        return ReplayMode.TRIAL if self.explains else ReplayMode.ON

    @property
    def triton(self) -> "Toolchain | None":
        """What builds the kernels, if they are written in Triton."""
        if self.codegen != "triton":
            return None
        from flyback._triton_toolchain import toolchain

        return toolchain()


def parse_options(options: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    if not isinstance(options, Mapping | None):
        raise InputError(f"flyback's options must be a dict, not {type(options).__name__}")
    given = dict(options or {})
    for name in given:
        if name not in _CHOICES:
            raise InputError(f"flyback has no option {name!r}; its options are {_quoted(tuple(_CHOICES))}")
    if mode is not None:
        given.setdefault("mode", mode)
    return Options(**given)


def parse_export_options(options: Mapping[str, Any] | None) -> Options:
    for name in options if isinstance(options, Mapping) else ():
        if name != "codegen":
            raise InputError(f"export has no option {name!r}; its only option is 'codegen'")
    return parse_options(options)


def _quoted(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names))
