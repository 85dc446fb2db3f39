"""Measures ahead-of-time Triton kernels on a GPU. docs/performance.md explains each figure."""

import argparse
import datetime
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import isolation
import probes
import results
import torch

from triton_kernels import measure, page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge the rows into this file")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    context = {"machine": probes.describe_machine("cuda"), "date": datetime.date.today().isoformat()}
    rows: results.Rows = {}
    with tempfile.TemporaryDirectory(prefix="flyback-bench-") as scratch:
        isolation.keep_caches_in(Path(scratch))
        for name, row in measure.everything(Path(scratch)):
            rows[name] = context | row
            if given.json:
                results.merge(given.json, "cuda", {name: rows[name]})
    for title, text in [*page.details(rows), ("Targets", page.verdicts(rows))]:
        print(f"\n{title}\n{text}")


main()
