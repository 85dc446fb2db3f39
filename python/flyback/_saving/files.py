"""Names the files of a report's kernels, and writes them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from flyback._core import InputError
from flyback._report import Kernel
from flyback._saving import c_program, triton_program
from flyback._saving.samples import Sample
from flyback._saving.text import comment, origin


def save_kernels(kernels: Iterable[Kernel], folder: str | os.PathLike[str]) -> list[Path]:
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"save needs the path of a folder, not {type(folder).__name__}")
    programs: dict[str, str] = {}
    headers: dict[str, str] = {}
    stems: set[str] = set()
    for kernel, sample in _distinct(kernels):
        numbered = (f"{kernel.name}_{number}" for number in itertools.count(2))
        stem = next(each for each in itertools.chain([kernel.name], numbered) if each not in stems)
        stems.add(stem)
        language, marker = (triton_program, "#") if sample.triton else (c_program, "//")
        about = [*origin(kernel.ops, kernel.locations), f"Schedule: {kernel.schedule}", "To run it, in this folder:"]
        heading = f"{comment(marker, about)}{marker}   {language.command(sample, stem)}\n\n"
        programs[stem + language.suffix(sample)] = heading + language.program(sample)
        headers |= language.headers(sample)

    root = Path(folder)
    try:
        root.mkdir(parents=True, exist_ok=True)
        for name, text in (headers | programs).items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(text, encoding="utf-8")
    except FileExistsError as error:
        raise InputError(f"cannot save kernels in {root}: {error.filename} is not a folder") from error
    except (OSError, ValueError) as error:
        raise InputError(f"cannot save kernels in {root}: {error}") from error
    return [root / name for name in programs]


def _distinct(kernels: Iterable[Kernel]) -> list[tuple[Kernel, Sample]]:
    """Each generated kernel's first launch that has work to do, or else its last."""
    chosen: dict[tuple[str, bytes], tuple[Kernel, Sample]] = {}
    for kernel in kernels:
        if kernel._sample is not None:
            earlier = chosen.get(kernel._identity)
            if earlier is None or 0 in earlier[1].grid:
                chosen[kernel._identity] = (kernel, kernel._sample)
    return list(chosen.values())
