"""The chart in docs/performance.md: flyback against Inductor, a column for each device."""

from pathlib import Path
from typing import Any

import matplotlib
import results
import workloads
from matplotlib.figure import Figure
from results import Rows

_WIN, _LOSS, _PEER, _SHARED = "#1b7f79", "#d1603d", "#8d99ae", "#dde1e7"
_INCHES_PER_BAR = 0.22


def _has_bar(name: str) -> bool:
    return name not in workloads.SWEEP + workloads.GENERATE


def _draw_speed(axes: Any, title: str, rows: Rows) -> None:
    speedups = {name: results.speedup(row) for name, row in rows.items() if _has_bar(name)}
    for y, speedup in enumerate(speedups.values()):
        if speedup is None:
            axes.text(1, y, " no figure", va="center", color=_LOSS)
        else:
            bar = axes.barh(y, speedup - 1, left=1, color=_WIN if speedup >= 1 else _LOSS)
            axes.bar_label(bar, [f"{speedup:.2f}x"], padding=3)
    known = [1, *filter(None, speedups.values())]
    margin = 1.2 * (max(known) / min(known)) ** 0.15  # room for the labels
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(known) / margin, max(known) * margin)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(speedups)), speedups)
    axes.set_ylim(len(speedups), -1)
    axes.set_title(f"{title}: flyback's speed over Inductor's", loc="left")


def _draw_compile_time(axes: Any, title: str, rows: Rows) -> None:
    models = {name: row for name, row in rows.items() if workloads.is_model(name)}
    for offset, backend, color in [(-0.27, "aot_eager", _SHARED), (0, "flyback", _WIN), (0.27, "inductor", _PEER)]:
        times = {y: s for y, row in enumerate(models.values()) if (s := results.figure(row, backend, "first_s"))}
        bars = axes.barh([y + offset for y in times], list(times.values()), height=0.27, color=color, label=backend)
        axes.bar_label(bars, fmt="{:.1f}", padding=3, fontsize=7)
    axes.margins(x=0.1)
    axes.set_yticks(range(len(models)), models)
    axes.invert_yaxis()
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False)
    axes.set_title(f"{title}: first call with empty caches, seconds", loc="left")


def draw(devices: dict[str, Rows], path: Path) -> None:
    bars = max(sum(map(_has_bar, rows)) for rows in devices.values())
    models = max(sum(map(workloads.is_model, rows)) for rows in devices.values())
    heights = [0.8 + _INCHES_PER_BAR * bars, 1 + 2 * _INCHES_PER_BAR * models]
    # With the salt fixed and no date, the same results give the same file.
    style: Any = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "flyback"}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(5.5 * len(devices), sum(heights)), layout="constrained")
        grid = figure.subplots(2, len(devices), squeeze=False, height_ratios=heights)
        for (title, rows), (upper, lower) in zip(devices.items(), grid.T, strict=True):
            _draw_speed(upper, title, rows)
            _draw_compile_time(lower, title, results.compiles(rows))
        figure.savefig(path, metadata={"Date": None})
