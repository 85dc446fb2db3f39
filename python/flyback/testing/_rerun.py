"""The shell command that runs one test again, under the runner that is running it now."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any


def rerun_command(test_class: type, test_name: str, environment: dict[str, str]) -> str:
    module = sys.modules.get(test_class.__module__)
    file = getattr(module, "__file__", None)
    # A child process inherits this variable, so it counts only if it names this very test.
    pytest_file, _, pytest_name = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0].partition("::")
    if f"::{test_class.__name__}::{test_name}[" in f"::{pytest_name}[":
        arguments = ["pytest", f"{os.path.abspath(file) if file else pytest_file}::{pytest_name}"]
        if any(hasattr(holder, "pytestmark") for holder in (module, test_class, getattr(test_class, test_name))):
            arguments += ["-m", ""]  # The project's settings may deselect a mark by default.
    else:
        module_name = _importable_name(module, file) or test_class.__module__
        arguments = ["unittest", f"{module_name}.{test_class.__name__}.{test_name}"]
        if file:
            depth = module_name.count(".") + (Path(file).stem == "__init__")
            folders = [str(Path(file).absolute().parents[depth]), os.environ.get("PYTHONPATH")]
            environment = {**environment, "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, folders)))}
    settings = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    return " ".join([*settings, shlex.join([sys.executable, "-m", *arguments])])


def _importable_name(module: Any, file: str | None) -> str | None:
    """A script calls itself `__main__`."""
    if spec := getattr(module, "__spec__", None):
        return spec.name
    return Path(file).stem if file else None
