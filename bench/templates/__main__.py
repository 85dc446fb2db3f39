"""Measures Hopper's templates. docs/performance.md explains each figure."""

import argparse
import datetime
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import isolation
import results

from templates import page
from templates.cases import all_cases
from templates.measure import measure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starts", nargs="*", metavar="NAME", help="how the cases' names start; by default all run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge the rows into this file")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="cases that compile at once")
    parser.add_argument("--untuned", action="store_true", help="leave out the peers that time their own candidates")
    given = parser.parse_args()
    names = [name for start in given.starts or [""] for name in all_cases() if name.startswith(start)]
    if not names or given.jobs < 1:
        parser.error("there is no such case, or --jobs is not positive")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking whether there is a GPU must not start CUDA
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool in each worker would only compete
    rows: results.Rows = {}
    with tempfile.TemporaryDirectory(prefix="flyback-bench-", ignore_cleanup_errors=True) as scratch:
        isolation.keep_caches_in(Path(scratch))
        for name, row in measure(names, given.jobs, not given.untuned, Path(scratch)):
            rows[name] = row | {"date": datetime.date.today().isoformat()}
            if "error" in row:
                print(f"{name}: {row['error']}", flush=True)
            elif given.json:
                results.merge(given.json, "cuda", {name: rows[name]})
    for title, text in [*page.details(rows), ("Targets", page.verdicts(rows))]:
        print(f"\n{title}\n{text}")
    return int(any("error" in row for row in rows.values()))


sys.exit(main())
