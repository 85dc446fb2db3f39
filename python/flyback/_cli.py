"""The `flyback` program."""

import argparse
import contextlib
import ctypes
import importlib
import importlib.metadata
import logging
import platform
import re
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flyback import __version__, _core, _with_runtime, export


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.cmake_dir:
        print(_with_runtime.INSTALLED / "lib/cmake/flyback")
        return 0
    if arguments.command is None:
        parser.error("name a command")
    try:
        arguments.run(arguments)
    except (_core.Error, OSError) as error:
        print(f"flyback: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="flyback", description="A C++ tensor compiler and runtime for PyTorch.")
    parser.add_argument("--version", action="version", version=f"flyback {__version__}")
    parser.add_argument("--cmake-dir", action="store_true", help="print the flyback_DIR that find_package needs")
    commands = parser.add_subparsers(dest="command")

    def add_command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary)
        command.set_defaults(run=run)
        return command

    command = add_command("export", _export, "compile a program that torch.export saved into a bundle")
    command.add_argument("model", type=Path, help="a .pt2 file; or a bundle, for --with-runtime alone")
    command.add_argument("-o", "--output", type=Path, help="by default the model's path, ending in .flyback")
    command.add_argument("--target", action="append", help="cpu, or a GPU such as sm_90; may be repeated")
    command.add_argument(
        "--with-runtime", type=Path, metavar="DIR", help="also gather the bundle and all that runs it in this folder"
    )
    command.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers classes or ops that the program uses; may be repeated",
    )

    command = add_command("inspect", _inspect, "describe a bundle, and run none of its code")
    command.add_argument("bundle", type=Path)
    command.add_argument("--verify", action="store_true", help="check the weights against their checksums")

    add_command("doctor", _doctor, "report the compilers, driver and libraries found")
    command = add_command("cache", _cache, "show or clear the cache of built kernels")
    command.add_argument("action", nargs="?", choices=["clear"], help="remove every entry")
    return parser


def _export(arguments: argparse.Namespace) -> None:
    if arguments.model.suffix == ".flyback":
        if arguments.with_runtime is None or arguments.output or arguments.target or arguments.modules:
            raise _core.InputError(
                f"{arguments.model} is a bundle already, so it takes --with-runtime and no other option"
            )
        bundle = arguments.model
    else:
        bundle = arguments.output or arguments.model.parent / f"{arguments.model.stem}.flyback"
        if bundle.exists() and bundle.samefile(arguments.model):
            raise _core.InputError(f"the bundle would replace {arguments.model}, which it is made from")
        export(_load_program(arguments.model, arguments.modules), path=bundle, target=arguments.target)
        print(f"wrote {bundle}")
    if arguments.with_runtime is not None:
        _with_runtime.gather(bundle, arguments.with_runtime)
        print(f"gathered {bundle.name} and its runtime in {arguments.with_runtime}")


def _load_program(path: Path, modules: list[str]) -> Any:
    classes = _classes_named_in(path)
    for name in ["torch", *modules]:
        try:
            importlib.import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise _core.InputError(f"cannot import {name!r}, to read {path}: {error}") from error
    _register_transformers_classes(classes)

    # torch.export.load logs why it failed, and raises an error that only points to the log.
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
            return False
        return True

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep_cause)
    try:
        return importlib.import_module("torch.export").load(path)
    except Exception as error:  # It raises many types.
        raise _core.InputError(
            f"PyTorch cannot read {path}: {causes[0] if causes else error}\n"
            "If a module registers a class or an op that the program uses, name it with --import MODULE."
        ) from error
    finally:
        logger.removeFilter(keep_cause)


def _classes_named_in(path: Path) -> set[str]:
    """The types of the containers that the program's inputs and outputs nest in."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if re.search(r"(^|/)models/[^/]*\.json$", name)]
            text = b"".join(map(archive.read, names)).decode(errors="replace")
    except zipfile.BadZipFile as error:
        raise _core.InputError(f"{path} is not an archive that torch.export.save wrote: {error}") from error
    return set(re.findall(r'\\"type\\": ?\\"([\w.]+)\\"', text))


def _register_transformers_classes(classes: set[str]) -> None:
    for name in classes:
        if name.startswith("transformers."):
            # PyTorch names any class that is still missing.
            with contextlib.suppress(ImportError, AttributeError):
                importlib.import_module(name.rpartition(".")[0])
                if name.endswith(".DynamicCache"):
                    importlib.import_module(
                        "transformers.integrations.executorch"
                    ).register_dynamic_cache_export_support()


def _inspect(arguments: argparse.Namespace) -> None:
    print(_core.describe_bundle(arguments.bundle, arguments.verify).decode(errors="backslashreplace").rstrip("\n"))
    if arguments.verify:
        print("The weights match their checksums.")


def _doctor(arguments: argparse.Namespace) -> None:
    print(f"flyback: {__version__}\nPython: {platform.python_version()}\nPyTorch: {_torch_version()}")
    print(_core.describe_machine())
    for subject, describe in [("cuDNN", _describe_cudnn), ("oneDNN", _describe_onednn)]:
        try:
            print(f"{subject}: {describe()}")
        except _core.ToolchainError as error:
            print(f"{subject}: {error}")
    print(_describe_cache())


def _cache(arguments: argparse.Namespace) -> None:
    if arguments.action == "clear":
        _core.clear_cache()
    print(_describe_cache())


def _torch_version() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "not found; run `pip install torch`"


def _describe_cudnn() -> str:
    path = _with_runtime.find_library("cuDNN")
    library = ctypes.CDLL(str(path))
    parts = [ctypes.c_int() for _ in range(3)]
    for index, part in enumerate(parts):
        library.cudnnGetProperty(index, ctypes.byref(part))
    return f"{'.'.join(str(part.value) for part in parts)}, {path}"


def _describe_onednn() -> str:
    path = _with_runtime.find_library("oneDNN")
    version = ctypes.CDLL(str(path)).dnnl_version
    version.restype = ctypes.POINTER(ctypes.c_int * 3)
    return f"{'.'.join(map(str, version().contents))}, {path}"


def _describe_cache() -> str:
    entries, used_bytes, limit_bytes = _core.cache_usage()
    return f"cache: {_core.cache_folder()}, {entries} entries, {used_bytes / 2**20:.1f} of {limit_bytes >> 20} MiB"
