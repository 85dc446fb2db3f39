"""What explain returns."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Kernel:
    """One launch of generated code, or of a user's Triton kernel. Launches of the same code share a name."""

    name: str
    source: str = field(repr=False)
    binary: bytes = field(repr=False)  # a shared object or a cubin
    ops: list[str]
    schedule: str
    refusals: list[str]  # why it was not fused with a kernel whose result it reads


@dataclass(frozen=True)
class LibraryCall:
    op: str
    library: str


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

    def __str__(self) -> str:
        distinct = len({(kernel.source, kernel.binary) for kernel in self.kernels})
        lines = [f"Graphs: {self.graphs}", f"Kernel launches: {len(self.kernels)} ({distinct} distinct)"]
        for kernel in self.kernels:
            lines.append(f"  {kernel.name}: {kernel.schedule}")
            ops = ", ".join(_counted(op, count) for op, count in Counter(kernel.ops).items())
            lines += textwrap.wrap(ops, 120, initial_indent="    ", subsequent_indent="    ")
            lines += [f"    not fused: {refusal}" for refusal in kernel.refusals]
        lines.append(f"Library calls: {len(self.library_calls)}")
        lines += [
            f"  {_counted(call.op, count)}: {call.library}" for call, count in Counter(self.library_calls).items()
        ]
        lines.append(f"Fallbacks: {len(self.fallbacks)}")
        for fallback, count in Counter(self.fallbacks).items():
            lines.append(f"  {_counted(fallback.op, count)}: {fallback.reason}")
            if fallback.location:
                lines.append(f"    {fallback.location}")
        if self.replays:
            lines.append("CUDA graph replay:")
            lines += [f"  graph {replay.graph}: {replay.description}" for replay in self.replays]
        return "\n".join(lines)


def _counted(op: str, count: int) -> str:
    return op if count == 1 else f"{op} x{count}"


def innermost_line(stack_trace: str | None) -> str | None:
    frames = re.findall(r'File "(.*)", line (\d+), in .*(?:\n {4}\s*(.*))?', stack_trace or "")
    if not frames:
        return None
    file, line, code = frames[-1]
    return f"{file}:{line}: {code}" if code else f"{file}:{line}"
