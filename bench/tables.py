"""Rows as text: a line for a workload, and Markdown tables that also read well in a terminal."""

import backends
import results
import workloads
from results import Graphs, Row, Rows, figure

_MISSING = "-"
_TOP_KERNELS_SHOWN = 4


def show(value: float | None, form: str = "{:.2f}", scale: float = 1) -> str:
    return _MISSING if value is None else form.format(value * scale)


def markdown(records: list[dict[str, str]]) -> str:
    """A column for each key, less those that are empty throughout."""
    if not records:
        return ""
    columns = [key for key in records[0] if any(record[key] != _MISSING for record in records)]
    if len(columns) < 2:
        return ""
    lines = [columns, *([record[key] for key in columns] for record in records)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _backends(rows: Rows) -> list[str]:
    """Less those of the warm first call, which has its own table."""
    found = dict.fromkeys(backend for row in rows.values() for backend in row["backends"])
    return [backend for backend in found if backend not in (backends.WARM, backends.DYNAMO_ALONE)]


def _time(row: Row, backend: str) -> str:
    return "failed" if "error" in row["backends"].get(backend, {}) else show(figure(row, backend, "us"), "{:.1f}")


def speed(rows: Rows) -> str:
    return markdown(
        [
            {"workload": name}
            | {f"{backend} µs": _time(row, backend) for backend in _backends(rows)}
            | {f"vs {peer}": show(results.speedup(row, peer), "{:.2f}x") for peer in ("eager", "inductor")}
            | {"vs reduce-overhead": show(results.speedup(row, backends.REDUCE_OVERHEAD), "{:.2f}x")}
            | {"vs best mode": show(results.speedup_over_best_mode(row), "{:.2f}x")}
            | {"vs combos": show(results.speedup(row, backends.COMBOS), "{:.2f}x")}
            | {"Triton vs inductor": show(results.speedup(row, of=backends.TRITON), "{:.2f}x")}
            | {"dynamic over static": show(results.dynamic_slowdown(row))}
            for name, row in rows.items()
            if name not in workloads.GENERATE
        ]
    )


def compile_time(rows: Rows) -> str:
    others = "eager", "aot_eager", "nothing", backends.MAX_AUTOTUNE, backends.TUNED
    compilers = [backend for backend in _backends(rows) if backend not in others]
    return markdown(
        [
            {"model": name}
            | {f"{b} first s": show(figure(row, b, "first_s")) for b in ["aot_eager", *compilers]}
            | {f"{b} own s": show(results.compile_seconds(row, b)) for b in compilers}
            | {"own share": show(results.compile_share(row)), "first share": show(results.share(row, "first_s"))}
            | {"Triton own share": show(results.compile_share(row, backends.TRITON))}
            | {"jobs": str(row["jobs"])}
            for name, row in rows.items()
            if workloads.is_model(name) and any("first_s" in figures for figures in row["backends"].values())
        ]
    )


def tuned_compile_time(rows: Rows) -> str:
    sides = {"inductor": backends.MAX_AUTOTUNE, "flyback": backends.TUNED}
    return markdown(
        [
            {"model": name}
            | {f"{side} own s": show(results.compile_seconds(row, backend)) for side, backend in sides.items()}
            | {"own share": show(results.tuned_compile_share(row), "{:.3f}"), "jobs": str(row["jobs"])}
            for name, row in rows.items()
            if workloads.is_model(name) and backends.TUNED in row["backends"]
        ]
    )


def warm_start(rows: Rows) -> str:
    return markdown(
        [
            {
                "model": name,
                '`backend="eager"` s': show(figure(row, backends.DYNAMO_ALONE, "first_s")),
                "flyback s": show(figure(row, backends.WARM, "first_s")),
                "ratio": show(results.warm_share(row)),
                "graph cache hits": show(figure(row, backends.WARM, "graph_cache_hits"), "{:g}"),
                "jobs": str(row["jobs"]),
            }
            for name, row in rows.items()
            if backends.WARM in row["backends"]
        ]
    )


def generation(rows: Rows) -> str:
    def bound(row: Row, backend: str, word: str) -> str:
        return f"{word} " if figure(row, backend, "cut_off") else ""

    return markdown(
        [
            {"workload": name}
            | {
                f"{backend} s": bound(row, backend, "over") + show(figure(row, backend, "generate_s"), "{:.1f}")
                for backend in _backends(rows)
            }
            | {"share": bound(row, "inductor", "under") + show(results.share(row, "generate_s"))}
            | {"graphs": show(figure(row, "flyback", "graphs"), "{:g}"), "jobs": str(row["jobs"])}
            for name, row in rows.items()
            if name in workloads.GENERATE
        ]
    )


def memory(rows: Rows) -> str:
    def peak(row: Row, backend: str) -> str:
        total, above = (show(figure(row, backend, key), "{:.1f}", 2**-20) for key in ("peak_bytes", "peak_above_bytes"))
        return total if total == _MISSING else f"{total} ({above})"

    return markdown(
        [
            {"workload": name}
            | {f"{backend} MiB": peak(row, backend) for backend in _backends(rows) if backend != "nothing"}
            | {"total share": show(results.share(row, "peak_bytes"))}
            | {"above share": show(results.share_above(row))}
            for name, row in rows.items()
            if name not in workloads.GENERATE
        ]
    )


def gpu_work(rows: Rows) -> str:
    def work(row: Row, backend: str) -> str:
        launches = figure(row, backend, "launches")
        return _MISSING if launches is None else f"{figure(row, backend, 'kernel_us'):.1f} ({launches:g})"

    return markdown(
        [
            {"workload": name} | {f"{b} µs": work(row, b) for b in _backends(rows)}
            for name, row in rows.items()
            if any("launches" in figures for figures in row["backends"].values())
        ]
    )


def bandwidth(rows: Rows) -> str:
    return markdown(
        [
            {"workload": name}
            | {f"{b} TB/s": show(results.bytes_per_second(row, b), scale=1e-12) for b in _backends(rows)}
            | {"copy TB/s": show(row["copy_bytes_per_s"], scale=1e-12)}
            | {"flyback over copy": show(results.copy_share(row))}
            for name, row in rows.items()
            if row["machine"]["gpu"] and name in workloads.LARGE + workloads.SWEEP
        ]
    )


def flyback_counts(rows: Rows) -> str:
    counts = {name: row["backends"].get("flyback", {}).get("stats") for name, row in rows.items()}
    return markdown(
        [
            {"model": name} | {key: show(stats.get(key), "{:g}") for key in ("kernel_launches", "fallback_calls")}
            for name, stats in counts.items()
            if stats and workloads.is_model(name)
        ]
    )


def scaling(graphs: Graphs) -> str:
    def both(sizes: list[Row], key: str, form: str, scale: float) -> str:
        return ", ".join(show(size[key], form, scale) for size in sizes)

    return markdown(
        [
            {
                "graph": name,
                "nodes": both(sizes, "nodes", "{:.0f}", 1),
                "own passes ms": both(sizes, "own_s", "{:.1f}", 1e3),
                "growth": show(results.growth(sizes, "own_s"), "{:.1f}x"),
                "without import ms": both(sizes, "own_without_import_s", "{:.1f}", 1e3),
                "growth without import": show(results.growth(sizes, "own_without_import_s"), "{:.1f}x"),
            }
            for name, sizes in graphs.items()
        ]
    )


def problems(name: str, row: Row) -> list[str]:
    return [
        f"{name}, {backend}: {kind} in {figures[kind]}"
        for backend, figures in row["backends"].items()
        for kind in ("error", "warning")
        if kind in figures
    ]


def line(name: str, row: Row) -> str:
    parts = [f"{name:<18}"]
    for backend, figures in row["backends"].items():
        words = [backend]
        if "us" in figures or "error" in figures:
            words.append("failed" if "error" in figures else f"{figures['us']:.1f}µs")
        if "first_s" in figures:
            words.append(f"first {figures['first_s']:.1f}s")
        if "generate_s" in figures:
            words.append(f"{figures['generate_s']:.1f}s")
        if figures.get("stats", {}).get("fallback_calls"):
            words.append(f"{figures['stats']['fallback_calls']:g} fallbacks")
        parts.append(" ".join(words))
    if (speedup := results.speedup(row)) is not None:
        parts.append(f"{speedup:.2f}x")
    return " | ".join(parts)


def top_kernels(name: str, row: Row) -> list[str]:
    return [
        f"  {name}, {backend}: "
        + "; ".join(
            f"{kernel['name'].removeprefix('void ')[:32]} {kernel['us']:.0f}µs/{kernel['launches']:g}"
            for kernel in figures["top_kernels"][:_TOP_KERNELS_SHOWN]
        )
        for backend, figures in row["backends"].items()
        if "top_kernels" in figures
    ]


def machine(row: Row) -> str:
    found = row["machine"]
    hardware = f"{found['cpu']} ({found['vectors']}), {found['cores']} cores"
    hardware = f"{found['gpu']}; {hardware}" if found["gpu"] else f"{hardware}, {found['threads']} threads"
    return f"{hardware}; " + ", ".join(f"{package} {version}" for package, version in found["versions"].items())
