"""Finds the installed Triton, and words the errors that blame it."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flyback._core import Error, InputError, ToolchainError


def is_installed() -> bool:
    if "triton" in sys.modules:
        return sys.modules["triton"] is not None
    try:
        found = importlib.util.find_spec("triton")
    except ImportError:
        return False
    return found is not None and found.origin is not None  # Any folder of that name is found, with no origin.


def module(name: str = "triton") -> Any:
    if not is_installed():
        raise ToolchainError("this needs Triton, which is not installed: pip install triton")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ToolchainError(f"cannot import {name}: {error}") from error


def version() -> str:
    return str(module().__version__)


def identity() -> str:
    """It differs between installations, and is cheap."""
    library = os.path.realpath(module("triton._C.libtriton").__file__)
    status = os.stat(library)
    return f"{version()} ({library}, {status.st_size} bytes, changed at {status.st_mtime_ns})"


class UnexportableError(Exception):
    """The kernel or its call is at fault. The message goes on from the kernel's name."""


class NotUnderstoodError(Exception):
    """Triton is unlike any that this adapter knows."""


@contextmanager
def naming(kernel: str) -> Iterator[None]:
    """Turn what goes wrong inside into one of flyback's errors, with the kernel's name."""
    try:
        yield
    except UnexportableError as error:
        raise InputError(f"the Triton kernel {kernel} {error}") from error.__cause__
    except Error as error:
        raise type(error)(f"cannot build the Triton kernel {kernel}: {error}") from error.__cause__
    # The others are how a private interface fails once it has changed.
    except (NotUnderstoodError, AttributeError, LookupError, TypeError) as error:
        cause = error if isinstance(error, NotUnderstoodError) else repr(error)
        raise ToolchainError(
            f"cannot build the Triton kernel {kernel}: flyback does not understand Triton {version()}: {cause}"
        ) from error
