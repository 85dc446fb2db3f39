"""The results file, {"device": ..., "rows": {workload: row}}, and the figures derived from a row."""

import json
from pathlib import Path
from typing import Any

import backends

Row = dict[str, Any]
Rows = dict[str, Row]
Graphs = dict[str, list[dict[str, Any]]]  # from scaling.py: for each shape of graph, the small and the large one


def read(path: Path, device: str) -> Rows:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_text())
        found, rows = content["device"], dict(content["rows"])
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} is not a results file: {error!r}") from error
    if found != device:
        raise SystemExit(f"{path} holds results for {found}, not {device}")
    return rows


def merge(path: Path, device: str, rows: Rows) -> None:
    """Replaces these rows and keeps the others. The file is whole at every moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps({"device": device, "rows": read(path, device) | rows}, indent=1) + "\n")
    draft.replace(path)


def peers(row: Row | None) -> dict[str, dict[str, Any]]:
    """The figures that no change to flyback can move, less those that only mean something beside a run of its own."""
    kept = ("us", "least_bytes", "peak_bytes", "peak_above_bytes", "launches", "kernel_us", "generate_s")
    return {
        backend: {key: figures[key] for key in kept if key in figures}
        for backend, figures in (row["backends"] if row else {}).items()
        if not backend.startswith("flyback") and figures.keys() & kept
    }


def with_lone_compiles(rows: Rows, alone: Rows) -> Rows:
    """Runs of every mode compile several models at once. Default compiles are read from `alone`, where it has them."""
    return {name: row | {"compiles": alone[name]} if name in alone else row for name, row in rows.items()}


def compiles(rows: Rows) -> Rows:
    return {name: row.get("compiles", row) for name, row in rows.items()}


def figure(row: Row, backend: str, key: str) -> float | None:
    value: float | None = row["backends"].get(backend, {}).get(key)
    return value


def ratio(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or bottom is None or bottom <= 0 else top / bottom


def _excess(row: Row, backend: str, baseline: str, key: str) -> float | None:
    whole, base = figure(row, backend, key), figure(row, baseline, key)
    return None if whole is None or base is None else whole - base


def speedup(row: Row, over: str = "inductor", of: str = "flyback") -> float | None:
    return ratio(figure(row, over, "us"), figure(row, of, "us"))


def speedup_over_faster(row: Row) -> float | None:
    """Over the faster of eager and Inductor."""
    eager, inductor = speedup(row, "eager"), speedup(row)
    return None if eager is None or inductor is None else min(eager, inductor)


def speedup_over_best_mode(row: Row) -> float | None:
    """Of flyback's default, over the quickest of Inductor's modes, all of which must have a figure."""
    each = [speedup(row, mode) for mode in ("inductor", backends.REDUCE_OVERHEAD, backends.MAX_AUTOTUNE)]
    return None if None in each else min(filter(None, each))


def dynamic_slowdown(row: Row) -> float | None:
    return ratio(figure(row, backends.DYNAMIC, "us"), figure(row, "flyback", "us"))


def warm_share(row: Row) -> float | None:
    return ratio(figure(row, backends.WARM, "first_s"), figure(row, backends.DYNAMO_ALONE, "first_s"))


def launches(row: Row) -> float | None:
    """By flyback's own count, in which an op left to PyTorch is one."""
    stats = row["backends"].get("flyback", {}).get("stats")
    return None if stats is None else stats["kernel_launches"] + stats["fallback_calls"]


def share(row: Row, key: str) -> float | None:
    """flyback's figure over Inductor's."""
    return ratio(figure(row, "flyback", key), figure(row, "inductor", key))


def share_above(row: Row) -> float | None:
    """Of the memory above weights and inputs. A share of next to nothing would mean nothing."""
    return share(row, "peak_above_bytes") if (figure(row, "inductor", "peak_above_bytes") or 0) >= 2**17 else None


def compile_seconds(row: Row, backend: str) -> float | None:
    """Negative where the backend's first call is quicker than aot_eager's."""
    return _excess(row, backend, "aot_eager", "first_s")


def compile_share(row: Row, of: str = "flyback", over: str = "inductor") -> float | None:
    return ratio(compile_seconds(row, of), compile_seconds(row, over))


def tuned_compile_share(row: Row) -> float | None:
    return compile_share(row, backends.TUNED, backends.MAX_AUTOTUNE)


def overhead_us(row: Row, backend: str) -> float | None:
    return _excess(row, backend, "nothing", "us")


def bytes_per_second(row: Row, backend: str) -> float | None:
    per_us = ratio(figure(row, backend, "least_bytes"), figure(row, backend, "us"))
    return None if per_us is None else per_us * 1e6


def copy_share(row: Row) -> float | None:
    return ratio(bytes_per_second(row, "flyback"), row["copy_bytes_per_s"])


def growth(sizes: list[dict[str, Any]], key: str) -> float | None:
    """The large graph's time over the small one's."""
    return ratio(sizes[1][key], sizes[0][key])
