"""Exports and runs models under flyback and AOTInductor. docs/performance.md explains each figure."""

import argparse
import datetime
import json
import os
import signal
import sys
import time
from pathlib import Path

import probes
import results
import tables

from bundles import page, suite
from bundles.measure import measure
from bundles.prepare import prepare

_BENCH = Path(__file__).resolve().parents[1]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/bundles", description=__doc__)
    parser.add_argument("stage", choices=["prepare", "measure", "all"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=suite.WORKLOADS, default=suite.WORKLOADS)
    parser.add_argument("--work", type=Path, metavar="FOLDER", help="default: build/bundles-DEVICE")
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge the rows into this file")
    parser.add_argument("--only", choices=[suite.FLYBACK, suite.PEER], help="prepare this side again, and no other")
    parser.add_argument("--jobs", type=int, default=1, help="exports that run at once (default 1)")
    parser.add_argument("--rounds", type=int, default=16, help="timed rounds (default 16)")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for all of prepare (default 1800)")
    parser.add_argument("--tiny", action="store_true", help="one-layer models, to try the benchmark itself")
    given = parser.parse_args()
    if given.jobs < 1 or given.rounds < 2:
        parser.error("--jobs must be at least 1, and --rounds at least 2")
    if given.tiny and given.json and given.json.resolve().is_relative_to(_BENCH / "results"):
        parser.error("--tiny results are not for publishing: give another --json")
    return given


def _open_work(given: argparse.Namespace) -> suite.Work:
    folder = given.work or _BENCH.parent / "build" / f"bundles-{given.device}{'-tiny' if given.tiny else ''}"
    label, kind = folder / "kind.json", {"device": given.device, "tiny": given.tiny}
    if not label.exists():
        if given.stage == "measure":
            raise SystemExit(f"nothing is prepared in {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        label.write_text(json.dumps(kind))
    if json.loads(label.read_text()) != kind:
        raise SystemExit(f"{folder} was prepared with {label.read_text()}, not {json.dumps(kind)}")
    return suite.Work(folder.resolve(), given.device, given.tiny)


def _measure(work: suite.Work, names: list[str], rounds: int, path: Path | None) -> results.Rows:
    if work.device == "cpu":
        os.sync()  # or the disk is still being written during the first rounds
    start = time.monotonic()
    context = {"machine": probes.describe_machine(work.device), "date": datetime.date.today().isoformat()}
    print(tables.machine(context), flush=True)
    rows: results.Rows = {}
    for finished in measure(work, names, rounds):
        for name, row in finished.items():
            rows[name] = context | row | ({"tiny": True} if work.tiny else {})
            if path:
                results.merge(path, work.device, {name: rows[name]})
            for text in [tables.line(name, row), *tables.problems(name, row)]:
                print(f"{time.monotonic() - start:4.0f}s {text}", flush=True)
    return rows


def main() -> int:
    given = _parse()
    if given.json:
        results.read(given.json, given.device)  # refuse an unfit file before any work is done
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    work, names = _open_work(given), list(dict.fromkeys(given.workloads))
    if given.stage != "measure":
        succeeded = prepare(work, names, given.only, given.jobs, given.timeout)
        if given.stage == "prepare":
            return int(not succeeded)
    rows = _measure(work, names, given.rounds, given.json)
    for title, text in [*page.details(work.device, rows), ("Targets", page.verdicts(work.device, rows))]:
        print(f"\n{title}\n{text}")
    return int(any("error" in figures for row in rows.values() for figures in row["backends"].values()))
