"""The project's speed targets, and whether the results meet them."""

import statistics
from collections.abc import Callable

import results
import workloads
from results import Graphs, Row, Rows

Record = dict[str, str]
Values = dict[str, float | None]

_KERNELS = [name for name in workloads.KERNELS if not workloads.draws_random_numbers(name)]


def values_of(rows: Rows, names: list[str], measure: Callable[[Row], float | None]) -> Values:
    return {name: measure(rows[name]) if name in rows else None for name in names}


def _known(values: Values) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None}


def _verdict(values: Values, missed: str) -> str:
    """A target is met only if every one of its workloads has a figure."""
    absent = len(values) - len(_known(values))
    if absent == len(values):
        return "not measured"
    gap = f"no figure for {absent} of {len(values)}" if absent else ""
    return "; ".join(filter(None, [missed, gap])) or "met"


def each(what: str, values: Values, bound: float, at_most: bool) -> Record:
    known = _known(values)
    misses = [f"{name} {value:.3f}" for name, value in known.items() if (value > bound if at_most else value < bound)]
    ends = [min(known.values()), max(known.values())] if known else []
    return {
        "figure": what,
        "target": f"at {'most' if at_most else 'least'} {bound:.3g}",
        "measured": " to ".join(dict.fromkeys(f"{end:.2f}" for end in ends)) or "-",
        "result": _verdict(values, f"**missed**: {', '.join(misses)}" if misses else ""),
    }


def _mean(what: str, values: Values, least: float) -> Record:
    known = _known(values)
    mean = statistics.geometric_mean(known.values()) if known else None
    return {
        "figure": what,
        "target": f"at least {least:g}",
        "measured": "-" if mean is None else f"{mean:.3f}",
        "result": _verdict(values, "**missed**" if mean is not None and mean < least else ""),
    }


def _overhead_share(row: Row) -> float | None:
    return results.ratio(results.overhead_us(row, "flyback"), results.overhead_us(row, "inductor"))


def on_device(device: str, rows: Rows) -> list[Record]:
    least_speedups = {1: 1.3, 16: 0.97} if device == "cuda" else {1: 0.97}  # by batch size
    models = [name for batch in least_speedups for name in workloads.models(batch)]
    kernels = values_of(rows, _KERNELS, results.speedup)
    compiles = values_of(rows, models, results.compile_share)
    overhead = values_of(rows, ["tiny_call"], _overhead_share)
    peaks = values_of(rows, workloads.KERNELS + models, lambda row: results.share(row, "peak_bytes"))
    peaks_above = values_of(rows, models, results.share_above)
    speedups = {batch: values_of(rows, workloads.models(batch), results.speedup) for batch in least_speedups}
    return [
        each("Compile time of each model, share of Inductor's", compiles, 0.2, at_most=True),
        _mean("Kernel workloads, geometric mean of speed over Inductor's", kernels, 1.0),
        each("Each kernel workload, speed over Inductor's", kernels, 0.85, at_most=False),
        each("`tiny_call` above a backend that does nothing, share of Inductor's", overhead, 0.5, at_most=True),
        *(
            each(f"Models at batch {batch}, speed over Inductor's", speedups[batch], least, at_most=False)
            for batch, least in least_speedups.items()
        ),
        each("Peak memory, share of Inductor's", peaks, 1.05, at_most=True),
        each("Models' peak memory above weights and inputs, share of Inductor's", peaks_above, 1.05, at_most=True),
    ]


def on_scaling(graphs: Graphs) -> list[Record]:
    return [
        each(what, {name: results.growth(sizes, key) for name, sizes in graphs.items()}, 15, at_most=True)
        for what, key in [
            ("Time in flyback's passes, large graph over small", "own_s"),
            ("The same, without the import from Python", "own_without_import_s"),
        ]
    ]
