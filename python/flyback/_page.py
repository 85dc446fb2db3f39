"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from html import escape
from typing import TYPE_CHECKING

import torch

from flyback._saving.text import counted, list_ops

if TYPE_CHECKING:
    from flyback._report import Kernel, Report

_SMALLEST_COPY, _LARGEST_COPY = 20, 28  # as powers of two
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid #8884; overflow-wrap: anywhere }
th, td:first-child { white-space: nowrap }
details > :not(summary) { width: 190%; box-sizing: border-box; white-space: pre-wrap }
.kernels td:nth-child(n+2), .kernels th:nth-child(n+2) { text-align: right; white-space: nowrap; vertical-align: top }
.kernels { table-layout: fixed } .kernels th:first-child { width: 52% }
summary { cursor: pointer; overflow: hidden; text-overflow: ellipsis; font-family: ui-monospace, monospace }
pre { font-size: 13px; overflow-x: auto; background: #8881; padding: .6rem }
meter { width: 4rem; margin-left: .4rem }
.note { opacity: .7 }
"""
_METHOD = (
    "Each kernel was timed alone, on made-up operands of the traced sizes. Its limit is the time of a copy that moves "
    "as many bytes or, if that is longer, of the library's matrix product with as many multiplies. Both run on warm "
    "caches, where a kernel can beat the copy. A tiny one shows only what a launch costs. A kernel has no time if it "
    "needs real indices, or was built for another machine."
)


class _Markup(str):
    """Text that is HTML already. Any other is escaped."""


def _tag(name: str, *content: str, **attributes: str) -> _Markup:
    named = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inner = "".join(part if isinstance(part, _Markup) else escape(part) for part in content)
    return _Markup(f"<{name}{named}>{inner}</{name}>")


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]], **attributes: str) -> _Markup:
    lines = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    head = _tag("tr", *(_tag("th", title) for title in heads))
    return _tag("table", head, *lines, **attributes) if lines else _tag("p", "None.")


def _best_seconds(work: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(repeats := 20 if device == "cuda" else 1):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)


@functools.cache
def _copy_rate(device: str, power: int) -> float:
    """Of a copy that moves 2 ** power bytes, or of a longer one if that is quicker, as where a call costs most."""
    source = torch.ones(2**power // 8, dtype=torch.float32, device=device)
    rate = 2 * source.nbytes / _best_seconds(functools.partial(source.clone().copy_, source), device)
    return max(rate, _copy_rate(device, power + 1)) if power < _LARGEST_COPY else rate


@functools.cache
def _multiply_rate() -> float:
    square = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    return float(len(square) ** 3) / _best_seconds(lambda: square @ square, "cuda")


def _share_of_limit(kernel: Kernel, seconds: float) -> float:
    power = min(max(kernel.bytes_moved.bit_length() - 1, _SMALLEST_COPY), _LARGEST_COPY)
    moving = kernel.bytes_moved / _copy_rate("cpu" if kernel.language == "C++" else "cuda", power)
    return max(moving, kernel._multiplies and kernel._multiplies / _multiply_rate()) / seconds


def _size(count: float) -> str:
    scale, unit = next((pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= pair[0]), (1, "B"))
    return f"{count / scale:.3g} {unit}" if count < 999.5 * scale else f"{count / scale:.0f} {unit}"


def _kernel_row(launches: list[Kernel]) -> list[str]:
    kernel = launches[0]
    lines = dict.fromkeys(line for launch in launches for line in launch.locations)
    details = _tag(
        "details",
        _tag("summary", kernel.name),
        _tag("p", f"{kernel.language}: {kernel.schedule}"),
        _tag("p", list_ops(kernel.ops)),
        *(_tag("p", f"Not fused: {refusal}", class_="note") for refusal in kernel.refusals),
        _tag("pre", "\n".join(lines) or "No line of the model is known."),
        _tag("pre", kernel.source),
    )
    row = [details, str(len(launches)), _size(kernel.bytes_moved)]
    seconds = kernel._time()
    if not seconds:
        return [*row, "not timed", ""]
    share = _share_of_limit(kernel, seconds)
    bar = _tag("meter", value=f"{min(share, 1):.3f}")
    return [*row, f"{seconds * 1e6:,.1f} µs", _tag("span", f"{share:.0%}", bar)]


def _section(title: str, report: Report) -> Iterator[_Markup]:
    alike: dict[object, list[Kernel]] = {}
    for kernel in report.kernels:
        alike.setdefault((kernel._identity, kernel.bytes_moved), []).append(kernel)
    yield _tag("h2", title)
    yield _tag("h3", f"Kernel launches: {len(report.kernels)}")
    heads = "Kernel", "Launches", "Bytes moved", "Time", "Share of limit"
    yield _table(heads, map(_kernel_row, alike.values()), class_="kernels")
    yield _tag("h3", f"Library calls: {len(report.library_calls)}")
    calls = Counter(report.library_calls).items()
    yield _table(("Op", "Library", "Why"), ((counted(it.op, count), it.library, it.reason) for it, count in calls))
    yield _tag("h3", f"Fallbacks: {len(report.fallbacks)}")
    left = Counter(report.fallbacks).items()
    yield _table(("Op", "Why", "Line"), ((counted(it.op, count), it.reason, it.location or "") for it, count in left))


def page_of(report: Report) -> str:
    backward = report.backward
    sections = [*_section("What ran" if backward is None else "Forward", report)]
    sections += _section("Backward", backward) if backward else []
    head = _tag(
        "head",
        _Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        _Markup(
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        ),
        _tag("title", "flyback report"),
        _tag("style", _Markup(_STYLE)),
    )
    body = _tag("body", _tag("h1", "flyback report"), _tag("p", _METHOD, class_="note"), *sections)
    return f"<!doctype html>\n{_tag('html', head, body, lang='en')}\n"
