"""Bundles' rows as Markdown, for docs/performance.md and the terminal."""

from collections.abc import Callable

import results
import tables
import targets
from results import Row, Rows, figure, ratio
from tables import show

from bundles import suite
from bundles.suite import BARE, FLYBACK, PEER

_MB = 1e6
_MEMORY_ALLOWANCE_MB = 100
_FIRST_ROWS = [suite.first_row(name) for name in [*suite.MODELS, suite.DECODE]]


def _share(key: str) -> Callable[[Row], float | None]:
    return lambda row: ratio(figure(row, FLYBACK, key), figure(row, PEER, key))


def _speedup(row: Row) -> float | None:
    return results.speedup(row, PEER)


def _excess_mb(row: Row) -> float | None:
    peak, planned = (figure(row, FLYBACK, key) for key in ("peak_bytes", "planned_bytes"))
    return None if peak is None or planned is None else (peak - planned - row["weight_bytes"]) / _MB


def _overhead_us(row: Row) -> float | None:
    whole, bare = (figure(row, side, "us") for side in (FLYBACK, BARE))
    return None if whole is None or bare is None else whole - bare


def _runtime_mb(row: Row) -> float | None:
    return ratio(figure(row, FLYBACK, "stripped_bytes"), _MB)


def _model_rows(device: str) -> list[str]:
    return [row for name in suite.MODELS for row in suite.batches(name, device)]


def verdicts(device: str, rows: Rows) -> str:
    def target(
        what: str, names: list[str], measure: Callable[[Row], float | None], bound: float, at_most: bool = True
    ) -> targets.Record:
        return targets.each(what, targets.values_of(rows, names, measure), bound, at_most)

    records = [
        target("Export time above `torch.export`'s, share of AOTInductor's", _FIRST_ROWS, _share("export_s"), 0.2),
        target("Steady calls, speed over AOTInductor's", _model_rows(device), _speedup, 0.97, at_most=False),
        target("Tokens a second, over AOTInductor's", [suite.DECODE], _speedup, 0.97, at_most=False),
        target("One small kernel, µs above a bare launch", [suite.SMALL_KERNEL], _overhead_us, 1),
    ]
    if device == "cpu":
        records += [
            target("Process start to ready, share of AOTInductor's", _FIRST_ROWS, _share("ready_s"), 1 / 3),
            target("Resident MB above weights and planned buffers", _FIRST_ROWS, _excess_mb, _MEMORY_ALLOWANCE_MB),
            target("Runtime library, stripped, MB", [suite.RUNTIME], _runtime_mb, 2),
        ]
    return tables.markdown(records)


def _both(row: Row, key: str, unit: str, form: str = "{:.2f}", scale: float = 1) -> dict[str, str]:
    return {f"{side} {unit}": show(figure(row, side, key), form, scale) for side in (PEER, FLYBACK)}


def _export(row: Row) -> dict[str, str]:
    return (
        {"torch.export s": show(row.get("trace_s"))}
        | _both(row, "export_s", "s")
        | {"share": show(_share("export_s")(row))}
        | _both(row, "file_bytes", "file MB", "{:.0f}", 1 / _MB)
        | {"jobs": ", ".join(dict.fromkeys(show(figure(row, side, "jobs"), "{:g}") for side in (PEER, FLYBACK)))}
    )


def _start(row: Row) -> dict[str, str]:
    return (
        _both(row, "ready_s", "ready ms", "{:.0f}", 1e3)
        | {"ready share": show(_share("ready_s")(row))}
        | _both(row, "first_result_s", "first result ms", "{:.0f}", 1e3)
        | {"first result share": show(_share("first_result_s")(row))}
    )


def _latency(row: Row) -> dict[str, str]:
    return _both(row, "us", "ms", "{:.3f}", 1e-3) | {"vs aotinductor": show(_speedup(row), "{:.2f}x")}


def _decoding(row: Row) -> dict[str, str]:
    rates = {f"{side} tokens/s": show(ratio(1e6, figure(row, side, "us")), "{:.1f}") for side in (PEER, FLYBACK)}
    return rates | {"vs aotinductor": show(_speedup(row), "{:.2f}x")}


def _memory(row: Row) -> dict[str, str]:
    if all(figure(row, side, "peak_bytes") is None for side in (PEER, FLYBACK)):
        return {}
    return (
        {"weights": show(row.get("weight_bytes"), "{:.0f}", 1 / _MB)}
        | {"planned buffers": show(figure(row, FLYBACK, "planned_bytes"), "{:.0f}", 1 / _MB)}
        | _both(row, "peak_bytes", "peak", "{:.0f}", 1 / _MB)
        | {"flyback above both": show(_excess_mb(row), "{:.0f}")}
        | _both(row, "library_bytes", "libraries", "{:.0f}", 1 / _MB)
    )


def _small_kernel(row: Row) -> dict[str, str]:
    times = {f"{side} µs": show(figure(row, side, "us")) for side in (BARE, FLYBACK)}
    return times | {"above bare µs": show(_overhead_us(row))}


def details(device: str, rows: Rows) -> list[tuple[str, str]]:
    """Titles and tables, less those that are empty."""

    def table(names: list[str], columns: Callable[[Row], dict[str, str]]) -> str:
        records = {name: columns(rows[name]) for name in names if name in rows}
        return tables.markdown([{"workload": name} | record for name, record in records.items() if record])

    found = [
        ("Failures", "\n".join(f"- {p}" for name, row in rows.items() for p in tables.problems(name, row))),
        ("Export time", table(_FIRST_ROWS, _export)),
        ("Process start", table(_FIRST_ROWS, _start)),
        ("Steady calls", table(_model_rows(device), _latency)),
        ("Greedy decoding", table([suite.DECODE], _decoding)),
        ("Resident memory and loaded libraries, MB", table(_FIRST_ROWS, _memory)),
        ("One small kernel", table([suite.SMALL_KERNEL], _small_kernel)),
    ]
    return [(title, text) for title, text in found if text]
