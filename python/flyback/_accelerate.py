"""Lets Hugging Face's Accelerate, and so the Trainer, take "flyback". It knows only a fixed list of backends."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MODULE = "accelerate.utils.dataclasses"
_NAME = "FLYBACK"


def _add_to(module: ModuleType) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if backends is None or not issubclass(backends, str):
        return
    member = str.__new__(backends, _NAME)
    member._name_ = member._value_ = _NAME
    usual = backends._missing_
    backends._missing_ = classmethod(lambda _, value: member if value == _NAME else usual(value))


class _OnImport:
    """Importing Accelerate here would bring in torch."""

    def find_spec(self, name: str, path: Sequence[str] | None, _target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_add(module: ModuleType) -> None:
                run(module)
                _add_to(module)

            loader.exec_module = run_and_add
        return spec


def register() -> None:
    if _MODULE in sys.modules:
        _add_to(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _OnImport())
