"""The project's speed targets, and whether the results meet them."""

import functools
import math
import statistics
from collections.abc import Callable

import backends
import results
import workloads
from results import Graphs, Row, Rows

Record = dict[str, str]
Values = dict[str, float | None]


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


def mean(what: str, values: Values, least: float) -> Record:
    known = _known(values)
    found = statistics.geometric_mean(known.values()) if known else None
    return {
        "figure": what,
        "target": f"at least {least:g}",
        "measured": "-" if found is None else f"{found:.3f}",
        "result": _verdict(values, "**missed**" if found is not None and found < least else ""),
    }


def _overhead_share(row: Row) -> float | None:
    return results.ratio(results.overhead_us(row, "flyback"), results.overhead_us(row, "inductor"))


def _near_the_limit(rows: Rows) -> Record:
    """Each workload must come near the copy rate, or else be well ahead of Inductor."""
    shares = values_of(rows, workloads.MEMORY_BOUND, results.copy_share)
    speedups = values_of(rows, workloads.MEMORY_BOUND, results.speedup)
    misses = [
        f"{name} {share:.3f} and {speedups[name] or math.nan:.2f}x"
        for name, share in _known(shares).items()
        if share < 0.9 and (speedups[name] or 0) < 1.2
    ]
    return each("Each large memory-bound workload, share of the copy rate", shares, 0.9, at_most=False) | {
        "target": "at least 0.9, or 1.2x Inductor",
        "result": _verdict(shares, f"**missed**: {', '.join(misses)}" if misses else ""),
    }


def _on_gpu(rows: Rows) -> list[Record]:
    def least(what: str, names: list[str], bound: float, over: str = "inductor") -> Record:
        return each(what, values_of(rows, names, lambda row: results.speedup(row, over)), bound, at_most=False)

    small_models = workloads.models(1) + workloads.DECODE
    sweep = values_of(rows, workloads.SWEEP, results.speedup)
    dynamic = values_of(rows, workloads.LARGE, results.dynamic_slowdown)
    over_best = values_of(rows, workloads.models(16), results.speedup_over_best_mode)
    tuned = values_of(rows, workloads.models_on("cuda"), results.tuned_compile_share)
    return [
        _near_the_limit(rows),
        least("Each large memory-bound workload, speed over Inductor's", workloads.MEMORY_BOUND, 0.97),
        least("`linear_gelu`, speed over Inductor's", ["linear_gelu"], 0.85),
        mean("The sweep, geometric mean of speed over Inductor's", sweep, 1.2),
        each("Each of the sweep, speed over Inductor's", sweep, 0.9, at_most=False),
        each("`many_rand`, launches", values_of(rows, ["many_rand"], results.launches), 1, at_most=True),
        least("`many_rand`, speed over Inductor's", ["many_rand"], 3),
        least("`many_rand`, speed over Inductor's with combo kernels", ["many_rand"], 1, backends.COMBOS),
        least("Models at batch 1, decoding too, speed over Inductor's", small_models, 2),
        least("The same, over Inductor's `reduce-overhead`", small_models, 1.1, backends.REDUCE_OVERHEAD),
        least("Models at batch 16, speed over Inductor's", workloads.models(16), 0.97),
        each("The same, over the best of Inductor's modes", over_best, 1.1, at_most=False),
        each("Compile time of each model under `max-autotune`, share of Inductor's", tuned, 0.1, at_most=True),
        each("Each large kernel workload, time with dynamic sizes over static", dynamic, 1.05, at_most=True),
    ]


def _on_cpu(rows: Rows) -> list[Record]:
    kernels = values_of(rows, workloads.LARGE, results.speedup_over_faster)
    models = values_of(rows, workloads.models(1), results.speedup)
    return [
        mean("Large kernel workloads, geometric mean of speed over the faster of eager and Inductor", kernels, 1.1),
        each("Each large kernel workload, speed over the faster of the two", kernels, 0.95, at_most=False),
        each("Models at batch 1, speed over Inductor's", models, 0.97, at_most=False),
    ]


def on_device(device: str, rows: Rows) -> list[Record]:
    def most(what: str, names: list[str], measure: Callable[[Row], float | None], bound: float) -> Record:
        return each(what, values_of(rows, names, measure), bound, at_most=True)

    def of_compiles(what: str, measure: Callable[[Row], float | None], bound: float) -> Record:
        return each(what, values_of(results.compiles(rows), models, measure), bound, at_most=True)

    models = workloads.models_on(device)
    generate_share, peak_share = (functools.partial(results.share, key=key) for key in ("generate_s", "peak_bytes"))
    return [
        *(_on_gpu(rows) if device == "cuda" else _on_cpu(rows)),
        most("`generate` from cold, share of Inductor's time", workloads.GENERATE, generate_share, 0.5),
        of_compiles("Compile time of each model, share of Inductor's", results.compile_share, 0.1),
        of_compiles('Warm first call of each model, over that of `backend="eager"`', results.warm_share, 1.2),
        most("`tiny_call` above a backend that does nothing, share of Inductor's", ["tiny_call"], _overhead_share, 0.5),
        most("Peak memory, share of Inductor's", workloads.KERNELS + models, peak_share, 1.05),
        most("Models' peak memory above weights and inputs, share of Inductor's", models, results.share_above, 1.05),
    ]


def on_generated_triton(rows: Rows) -> list[Record]:
    def speedups(names: list[str]) -> Values:
        return values_of(rows, names, lambda row: results.speedup(row, of=backends.TRITON))

    shares = values_of(rows, workloads.models_on("cuda"), lambda row: results.compile_share(row, backends.TRITON))
    small_models = speedups(workloads.models(1) + workloads.DECODE)
    return [
        mean("In Triton: kernel workloads, geometric mean of speed over Inductor's", speedups(workloads.KERNELS), 0.97),
        mean("The same, without the two that wait on launches", speedups(workloads.LARGE), 0.97),
        each("In Triton: models at batch 1, decoding too, speed over Inductor's", small_models, 1.5, at_most=False),
        each("In Triton: compile time of each model, share of Inductor's", shares, 0.5, at_most=True),
    ]


def measured(device: str, rows: Rows) -> list[Record]:
    return [record for record in on_device(device, rows) + on_generated_triton(rows) if record["measured"] != "-"]


def on_scaling(graphs: Graphs) -> list[Record]:
    return [
        each(what, {name: results.growth(sizes, key) for name, sizes in graphs.items()}, 15, at_most=True)
        for what, key in [
            ("Time in flyback's passes, large graph over small", "own_s"),
            ("The same, without the import from Python", "own_without_import_s"),
        ]
    ]
