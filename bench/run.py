"""Runs eager, Inductor and flyback side by side. docs/performance.md explains each figure."""

import argparse
import datetime
import gc
import itertools
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import isolation
import results
import tables
import targets
import training
import workloads
from contest import Contest, Settings


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parse() -> tuple[list[str], Settings, Path | None, Path | None]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="+", metavar="NAME", help="a workload, or kernels, models, sweep, generate, all or training"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backends", nargs="+", help="give it after NAME (default eager inductor flyback)")
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--json", type=Path, metavar="FILE", help="merge the rows into this file")
    files.add_argument("--against", type=Path, metavar="FILE", help="run flyback alone, beside this file's peers")
    parser.add_argument("--jobs", type=_positive, default=1, help="compiles that run at once (default 1)")
    parser.add_argument("--compiles", type=_positive, default=1, help="cold compiles of each model (default 1)")
    parser.add_argument("--rounds", type=_positive, help="timed rounds (default 42 on the CPU, 18 on the GPU)")
    parser.add_argument("--timeout", type=_positive, help="seconds for a compile (default 900 CPU, 150 GPU)")
    parser.add_argument("--cut-off", type=float, metavar="X", help="stop a peer's generate at X times flyback's time")
    parser.add_argument("--steady", action="store_true", help="take no compile times, and so compile side by side")
    parser.add_argument("--profile", action="store_true", help="count the GPU's launches and time each kernel")
    parser.add_argument("--verbose", action="store_true", help="show the workers' own output")
    given = parser.parse_args()
    cuda = given.device == "cuda"

    models = workloads.models_on(given.device)
    groups = {"kernels": workloads.KERNELS, "models": models, "sweep": workloads.SWEEP, "generate": workloads.GENERATE}
    groups["all"] = list(itertools.chain(*groups.values()))
    groups["training"] = workloads.training_on(given.device)
    names = list(dict.fromkeys(name for word in given.names for name in groups.get(word, [word])))
    any_model = rf"({'|'.join(workloads.MODEL_BASES)})_b[1-9]\d*(_train|_decode)?"
    for name in names:
        if name not in groups["all"] and not re.fullmatch(any_model, name):
            parser.error(f"unknown workload {name!r}; choose from {', '.join([*groups, *workloads.KERNELS, *models])}")
    if given.rounds == 1:
        parser.error("--rounds must be at least 2")
    settings = Settings(
        device=given.device,
        backends=list(
            dict.fromkeys(given.backends or (["flyback"] if given.against else ["eager", "inductor", "flyback"]))
        ),
        jobs=given.jobs,
        rounds=given.rounds or (18 if cuda else 42),
        compiles=given.compiles,
        timeout=given.timeout or (150 if cuda else 900),
        times_compiles=not (given.against or given.steady),
        profile=given.profile and cuda,
        verbose=given.verbose,
        cut_off=given.cut_off,
    )
    return names, settings, given.json, given.against


def _import_for_workers(with_models: bool) -> None:
    """Imports once what every forked worker needs. Each backend still pays for importing its own compiler."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking whether there is a GPU must not start CUDA
    import torch._dynamo  # noqa: F401

    if with_models:
        import transformers

        for name in ("GPT2Model", "BertModel", "LlamaModel", "ViTModel", "ResNetModel"):
            getattr(transformers, name)
    gc.freeze()  # or each collection walks all that was imported, and one that lands in a compile adds to its time


def _run(
    contest: Contest, names: list[str], settings: Settings, path: Path | None, stored: results.Rows
) -> results.Rows:
    start = time.monotonic()
    context: results.Row = contest.describe() | {
        "date": datetime.date.today().isoformat(),
        "jobs": settings.jobs,
        "rounds": settings.rounds,
    }
    print(f"{tables.machine(context)}; copy {context['copy_bytes_per_s'] / 1e9:.0f} GB/s", flush=True)
    rows: results.Rows = {}
    printed: set[str] = set()
    for name, figures in itertools.chain(
        contest.run_kernels([name for name in names if name in workloads.KERNELS + workloads.SWEEP]),
        contest.run_models([name for name in names if workloads.is_model(name)]),
        contest.run_generation([name for name in names if name in workloads.GENERATE]),
    ):
        row = rows[name] = context | {"backends": results.peers(stored.get(name)) | figures}
        if path:
            results.merge(path, settings.device, {name: row})
        # A model arrives once it is timed, and again with each later figure.
        for text in [tables.line(name, row), *tables.problems(name, row), *tables.top_kernels(name, row)]:
            if text not in printed:
                printed.add(text)
                print(f"{time.monotonic() - start:4.0f}s {text}", flush=True)
    return rows


def main() -> int:
    names, settings, path, against = _parse()
    stored = results.read(against, settings.device) if against else {}
    if against and not stored:
        raise SystemExit(f"{against} holds no results")
    if path:
        results.read(path, settings.device)  # refuse an unfit file before any work is done
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="flyback-bench-", ignore_cleanup_errors=True) as scratch:
        isolation.keep_caches_in(Path(scratch, "parent"))
        _import_for_workers(not set(names) <= {*workloads.KERNELS, *workloads.SWEEP})
        contest = Contest(settings, Path(scratch))
        try:
            rows = _run(contest, names, settings, path, stored)
        finally:
            contest.close()
    for title, table in [
        ("Peak memory (above weights and inputs)", tables.memory),
        ("Least bytes over time", tables.bandwidth),
        ("Kernel time (launches)", tables.gpu_work),
        ("Compile time", tables.compile_time),
        ("Compile time under max-autotune", tables.tuned_compile_time),
        ("Warm first call", tables.warm_start),
        ("generate from cold", tables.generation),
        ("Time per call", tables.speed),
        ("Training", training.details),
        ("Targets", lambda rows: tables.markdown(targets.measured(settings.device, rows))),
    ]:
        if text := table(rows):
            print(f"\n{title}\n{text}")
    return int(any("error" in figures for row in rows.values() for figures in row["backends"].values()))


if __name__ == "__main__":
    sys.exit(main())
