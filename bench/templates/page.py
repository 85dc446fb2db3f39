"""The rows of the templates' benchmark as Markdown, for docs/performance.md and the terminal."""

from collections.abc import Callable

import tables
import targets
from results import Row, Rows, figure, ratio
from tables import show

from templates.cases import all_cases

Measure = Callable[[Row], float | None]

# Each group's title, and our side in it.
_GROUPS = {
    "alone": ("The template alone", "template"),
    "fused": ("Products and their epilogues", "flyback"),
    "streaming": ("Few rows, with weights from memory", "flyback"),
    "float8": ("Float8", "flyback"),
    "grouped": ("Grouped products", "template"),
    "attention": ("Attention, length x head size", "template"),
    "flex": ("`flex_attention`", "flyback"),
}


def _speed(group: str, peer: str) -> Measure:
    return lambda row: ratio(figure(row, peer, "us"), figure(row, _GROUPS[group][1], "us"))


def _copy_share(row: Row) -> float | None:
    return ratio(ratio(row.get("bytes", 0) * 1e6, figure(row, "flyback", "us")), row.get("copy_bytes_per_s"))


def verdicts(rows: Rows) -> str:
    def values(group: str, measure: Measure) -> targets.Values:
        return targets.values_of(rows, [name for name in all_cases() if name.startswith(group)], measure)

    def mean(what: str, group: str, peer: str, least: float) -> targets.Record:
        return targets.mean(f"{what}, geometric mean", values(group, _speed(group, peer)), least)

    def each(what: str, group: str, peer: str, least: float) -> targets.Record:
        return targets.each(what, values(group, _speed(group, peer)), least, at_most=False)

    return tables.markdown(
        [
            mean("The template alone, speed over cuBLASLt's", "alone", "cublaslt", 0.97),
            mean("The same, over Inductor's TMA template", "alone", "inductor-tma", 1.05),
            mean("With epilogues, speed over Inductor's `max-autotune`", "fused", "max-autotune", 1.1),
            each("Each of those, over Inductor's default", "fused", "inductor", 0.97),
            targets.each("Up to 16 rows, share of the copy rate", values("streaming", _copy_share), 0.8, at_most=False),
            each("Float8, speed over PyTorch's", "float8", "eager", 0.95),
            each("Grouped products, speed over PyTorch's", "grouped", "eager", 0.95),
            each("The attention template, speed over PyTorch's", "attention", "eager", 0.9),
            each("`flex_attention`, speed over Inductor's", "flex", "inductor", 1.1),
        ]
    )


def details(rows: Rows) -> list[tuple[str, str]]:
    found = []
    for group, (title, ours) in _GROUPS.items():
        cases = {name: case for name, case in all_cases().items() if name.startswith(group) and name in rows}
        records = [
            {"workload": name.removeprefix(f"{group} ")}
            | {f"{side} µs": show(figure(rows[name], side, "us"), "{:.1f}") for side in case.sides}
            | {f"vs {peer}": show(_speed(group, peer)(rows[name]), "{:.2f}x") for peer in case.sides if peer != ours}
            | {"of copy rate": show(_copy_share(rows[name]))}
            for name, case in cases.items()
        ]
        if records:
            found.append((title, tables.markdown(records)))
    return found
