"""The `flyback` program."""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Sequence

from flyback import __version__, _core


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="flyback", description="A C++ tensor compiler and runtime for PyTorch.")
    parser.add_argument("--version", action="version", version=f"flyback {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="report the compilers, driver and libraries found")
    cache = commands.add_parser("cache", help="show or clear the cache of built kernels")
    cache.add_argument("action", nargs="?", choices=["clear"], help="remove every entry")
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "doctor":
            print(f"flyback: {__version__}\nPython: {platform.python_version()}\nPyTorch: {_torch_version()}")
            print(_core.describe_machine())
        elif arguments.action == "clear":
            _core.clear_cache()
        print(_describe_cache())
    except _core.Error as error:
        print(f"flyback: {error}", file=sys.stderr)
        return 1
    return 0


def _torch_version() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "not found; run `pip install torch`"


def _describe_cache() -> str:
    entries, used_bytes, limit_bytes = _core.cache_usage()
    return f"cache: {_core.cache_folder()}, {entries} entries, {used_bytes / 2**20:.1f} of {limit_bytes >> 20} MiB"
