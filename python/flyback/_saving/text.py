"""Comments and calls, in lines of 120 columns."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

_COLUMNS = 120


def counted(op: str, count: int) -> str:
    return op if count == 1 else f"{op} x{count}"


def list_ops(ops: Iterable[str]) -> str:
    return ", ".join(counted(op, count) for op, count in Counter(ops).items())


def origin(ops: Sequence[str], locations: Sequence[str]) -> list[str]:
    """The model's text starts on the third line, where Python no longer looks for a file's encoding."""
    return [f"Ops: {list_ops(ops)}", *(["From:"] if locations else []), *(f"  {line}" for line in locations)]


def comment(marker: str, paragraphs: Iterable[str]) -> str:
    """Whatever the paragraphs hold, it stays comment text."""
    lines = []
    for paragraph in paragraphs:
        printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in paragraph)
        width = _COLUMNS - 2 * len(f"{marker} ")
        for line in textwrap.wrap(printable, width, subsequent_indent="    ", break_on_hyphens=False) or [""]:
            # In C++, a last backslash or its trigraph would join the next line to this one.
            lines.append(f"{marker} {line} {marker}" if line.endswith(("\\", "??/")) else f"{marker} {line}".rstrip())
    return "".join(f"{line}\n" for line in lines)


def bracketed(opening: str, items: Sequence[str], closing: str, indent: str) -> str:
    """On one line if it fits, and otherwise with the items filling lines of their own."""
    line = f"{indent}{opening}{', '.join(items)}{closing}"
    if len(line) <= _COLUMNS:
        return line
    rows: list[str] = []
    for item in items:
        if rows and len(rows[-1]) + len(f" {item},") <= _COLUMNS:
            rows[-1] += f" {item},"
        else:
            rows.append(f"{indent}    {item},")
    return "\n".join([indent + opening, *rows, indent + closing])
