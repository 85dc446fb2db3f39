"""Writes the tables in docs/performance.md, and its chart, from bench/results/*.json."""

import argparse
import json
from pathlib import Path
from types import ModuleType

import chart
import results
import tables
import targets
import training
import workloads
from bundles import page as bundles_page
from results import Graphs, Rows
from templates import page as templates_page
from triton_kernels import page as triton_page

_BENCH = Path(__file__).resolve().parent
_BEGIN, _END = "<!-- begin results: written by bench/report.py -->", "<!-- end results -->"
_TITLES = {"cuda": "GPU", "cpu": "CPU"}


def _load(folder: Path) -> tuple[dict[str, Rows], dict[str, Graphs]]:
    """Rows and scaling figures by device. Of two files with the same row, the later name wins."""
    rows: dict[str, Rows] = {}
    graphs: dict[str, Graphs] = {}
    for path in sorted(folder.glob("*.json")):
        if path.name.startswith(("bundles-", "compile-", "templates-", "training-", "triton-")):
            continue
        content = json.loads(path.read_text())
        kind, into = ("graphs", graphs) if "graphs" in content else ("rows", rows)
        into.setdefault(content["device"], {}).update(content[kind])
    for device, measured in rows.items():
        rows[device] = results.with_lone_compiles(measured, results.read(folder / f"compile-{device}.json", device))
    order = workloads.models_on("cuda") + workloads.KERNELS + workloads.SWEEP + workloads.GENERATE
    ordered = {d: {name: rows[d][name] for name in order if name in rows[d]} | rows[d] for d in _TITLES if d in rows}
    return ordered, graphs


def _machines(rows: Rows) -> str:
    names: dict[str, list[str]] = {}
    for name, row in rows.items():
        names.setdefault(f"{row['date']} on {tables.machine(row)}", []).append(name)
    if len(names) == 1:
        return f"Measured {next(iter(names))}."
    return "\n".join(f"- Measured {machine}: {', '.join(measured)}." for machine, measured in names.items())


def _overheads(rows: Rows) -> str:
    if "tiny_call" not in rows:
        return ""
    excess = {backend: results.overhead_us(rows["tiny_call"], backend) for backend in ("inductor", "flyback")}
    return tables.markdown([{"backend": backend, "µs": tables.show(us)} for backend, us in excess.items()])


def _device_section(device: str, rows: Rows) -> list[str]:
    blocks = [f"## {_TITLES[device]}", _machines(rows), tables.markdown(targets.on_device(device, rows))]
    for title, text in [
        ("Failures", "\n".join(f"- {p}" for name, row in rows.items() for p in tables.problems(name, row))),
        ("Compile time", tables.compile_time(results.compiles(rows))),
        ("Compile time under `max-autotune`", tables.tuned_compile_time(rows)),
        ("Warm first call", tables.warm_start(results.compiles(rows))),
        ("`generate` from cold", tables.generation(rows)),
        ("Time per call", tables.speed(rows)),
        ("`tiny_call` above a backend that does nothing", _overheads(rows)),
        ("Summed kernel time (launches)", tables.gpu_work(rows)),
        ("Least bytes moved over time", tables.bandwidth(rows)),
        ("What flyback runs in a call", tables.flyback_counts(rows)),
        ("Peak memory (the part above weights and inputs)", tables.memory(rows)),
    ]:
        if text:
            blocks += [f"### {title}", text]
    return blocks


def _bundle_sections(folder: Path) -> list[str]:
    blocks = []
    for device, name in _TITLES.items():
        path = folder / f"bundles-{device}.json"
        rows = results.read(path, device)
        if any(row.get("tiny") for row in rows.values()):
            raise SystemExit(f"{path} holds rows measured with --tiny")
        if rows:
            blocks += [f"## Bundles on the {name}", _machines(rows), bundles_page.verdicts(device, rows)]
            for title, text in bundles_page.details(device, rows):
                blocks += [f"### {title}", text]
    return blocks


def _training_sections(folder: Path) -> list[str]:
    blocks = []
    for device, name in _TITLES.items():
        if rows := results.read(folder / f"training-{device}.json", device):
            failures = [f"- {problem}" for workload, row in rows.items() for problem in tables.problems(workload, row)]
            blocks += [f"## Training on the {name}", _machines(rows), training.verdicts(device, rows), *failures]
            blocks.append(training.details(rows))
    return blocks


def _generated_triton_section(folder: Path) -> list[str]:
    rows = results.read(folder / "triton-generated-cuda.json", "cuda")
    if not rows:
        return []
    verdicts = tables.markdown(targets.on_generated_triton(rows))
    failures = [f"- {problem}" for name, row in rows.items() for problem in tables.problems(name, row)]
    return ["## Generated Triton", _machines(rows), verdicts, *failures, tables.speed(rows), tables.compile_time(rows)]


def _section_of(page: ModuleType, title: str, path: Path) -> list[str]:
    rows = results.read(path, "cuda")
    if not rows:
        return []
    details = [block for heading, text in page.details(rows) for block in (f"### {heading}", text)]
    return [f"## {title}", _machines(rows), page.verdicts(rows), *details]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_BENCH / "results", metavar="FOLDER")
    parser.add_argument("--page", type=Path, default=_BENCH.parent / "docs" / "performance.md", metavar="FILE")
    given = parser.parse_args()
    rows, graphs = _load(given.results)
    if not rows and not graphs:
        raise SystemExit(f"no results in {given.results}: run bench/run.py with --json first")
    head, _, rest = given.page.read_text(encoding="utf-8").partition(_BEGIN)
    _, found, tail = rest.partition(_END)
    if not found:
        raise SystemExit(f"{given.page} must hold {_BEGIN} and then {_END}")

    blocks = []
    if rows:
        picture = given.page.with_suffix(".svg")
        chart.draw({_TITLES[device]: measured for device, measured in rows.items()}, picture)
        blocks.append(f"![flyback's speed and compile time beside Inductor's]({picture.name})")
    for device, measured in rows.items():
        blocks += _device_section(device, measured)
    for device, timed in graphs.items():
        blocks.append(f"## Growth of compile time, {_TITLES[device]} target")
        blocks += [tables.markdown(targets.on_scaling(timed)), tables.scaling(timed)]
    blocks += _training_sections(given.results)
    blocks += _section_of(templates_page, "Hopper's templates", given.results / "templates-cuda.json")
    blocks += _generated_triton_section(given.results) + _bundle_sections(given.results)
    blocks += _section_of(triton_page, "Triton kernels", given.results / "triton-cuda.json")
    given.page.write_text(head + "\n\n".join([_BEGIN, *blocks, _END]) + tail, encoding="utf-8")


if __name__ == "__main__":
    main()
