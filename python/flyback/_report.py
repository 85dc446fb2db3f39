"""What explain returns."""

import functools
import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from flyback._saving.samples import Sample
from flyback._saving.text import counted, list_ops

Language = Literal["C++", "CUDA", "Triton"]


@dataclass(frozen=True)
class Kernel:
    """One launch of generated code, or of a user's Triton kernel. Launches of the same code share a name."""

    name: str
    source: str = field(repr=False)
    binary: bytes = field(repr=False)  # a shared object or a cubin
    ops: list[str]
    schedule: str
    refusals: list[str]  # why it was not fused with a kernel whose result it reads
    language: Language
    locations: list[str]  # the lines of the traced program that its ops came from
    _sample: Sample | None = field(repr=False, compare=False)  # None for a user's kernel
    bytes_moved: int = field(default=0, compare=False)  # the fewest that it must read and write, at the traced sizes
    _multiplies: float = field(default=0, repr=False, compare=False)
    _time: Callable[[], float | None] = field(default=lambda: None, repr=False, compare=False)  # measures it

    @property
    def _identity(self) -> tuple[str, bytes]:
        """Equal for launches of the same code, whose sources may start with different comments."""
        return (self._sample.code if self._sample else self.source, self.binary)


@dataclass(frozen=True)
class LibraryCall:
    op: str
    library: str
    reason: str  # why none of flyback's templates takes its place; empty where none might


@dataclass(frozen=True)
class Fallback:
    """An op that PyTorch runs."""

    op: str
    reason: str
    location: str | None  # the line of the traced program that it came from


@dataclass(frozen=True)
class Replay:
    """A stretch of a graph's steps that can be replayed as a CUDA graph, or "none: " and the reason."""

    graph: int  # counted from 0
    description: str


@dataclass
class Report:
    graphs: int = 0
    kernels: list[Kernel] = field(default_factory=list)
    library_calls: list[LibraryCall] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    replays: list[Replay] = field(default_factory=list)
    # Each compiles a backward graph that did not run, and adds it to the report that it is given.
    _unrun: list[Callable[["Report"], None]] = field(default_factory=list, repr=False, compare=False)

    @functools.cached_property
    def backward(self) -> "Report | None":
        """What the gradients would compile to, unless none is needed or the function itself took them."""
        report = Report()
        for add in self._unrun:
            add(report)
        return report if self._unrun else None

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Time each kernel, and write this report and its `backward` as one page that needs no other file."""
        from flyback._page import page_of  # It brings in torch.

        Path(path).write_text(page_of(self), encoding="utf-8", errors="backslashreplace")
        return Path(path)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each distinct generated kernel as a file that runs and times itself on samples, and return the paths.

        Each file starts with the command that runs it. `folder` is made if need be, and files of the same names in it
        are replaced. A user's own Triton kernels are left out.
        """
        from flyback._saving.files import save_kernels  # It imports this module's types.

        return save_kernels(self.kernels, folder)

    def __str__(self) -> str:
        distinct = len({kernel._identity for kernel in self.kernels})
        shows_languages = any(kernel.language == "Triton" and kernel._sample for kernel in self.kernels)
        lines = [f"Graphs: {self.graphs}", f"Kernel launches: {len(self.kernels)} ({distinct} distinct)"]
        for kernel in self.kernels:
            language = f" ({kernel.language})" if shows_languages else ""
            lines.append(f"  {kernel.name}{language}: {kernel.schedule}")
            lines += textwrap.wrap(list_ops(kernel.ops), 120, initial_indent="    ", subsequent_indent="    ")
            lines += [f"    not fused: {refusal}" for refusal in kernel.refusals]
        lines.append(f"Library calls: {len(self.library_calls)}")
        for call, count in Counter(self.library_calls).items():
            lines.append(f"  {counted(call.op, count)}: {call.library}" + (call.reason and f", since {call.reason}"))
        lines.append(f"Fallbacks: {len(self.fallbacks)}")
        for fallback, count in Counter(self.fallbacks).items():
            lines.append(f"  {counted(fallback.op, count)}: {fallback.reason}")
            if fallback.location:
                lines.append(f"    {fallback.location}")
        if self.replays:
            lines.append("CUDA graph replay:")
            lines += [f"  graph {replay.graph}: {replay.description}" for replay in self.replays]
        if self.backward:
            lines += ["Backward:", textwrap.indent(str(self.backward), "  ")]
        return "\n".join(lines)


def innermost_line(stack_trace: str | None) -> str | None:
    frames = re.findall(r'File "(.*)", line (\d+), in .*(?:\n {4}\s*(.*))?', stack_trace or "")
    frames = [frame for frame in frames if not Path(frame[0]).is_relative_to(Path(__file__).parent)]
    if not frames:
        return None
    file, line, code = frames[-1]
    return f"{file}:{line}: {code}" if code else f"{file}:{line}"
