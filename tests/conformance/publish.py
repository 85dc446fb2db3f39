"""Writes docs/operators.md from whole runs of run.py.

python tests/conformance/publish.py build/operators-cpu.jsonl

A summary of each device's last run is kept in results/, so that a machine with no GPU can update its own column.
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import campaign

SUMMARIES = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
DEVICES = {"cpu": "CPU", "cuda": "GPU"}
STATES = {
    "compiled": "Every sample ran as generated kernels or library calls, with no fallback",
    "view": "The same, but with nothing to compute",
    "partly": "Some samples or dtypes had a fallback",
    "fallback": "Every sample had one",
    "untested": "Eager or `aot_eager` fails on every sample, or there is no tensor op to compile",
    "FAILED": "A wrong result, an error or a crash, on a sample that `aot_eager` passes",
}
INTRODUCTION = """# Operators

How each entry of PyTorch's operator database (`op_db`) runs under flyback. A fallback gives PyTorch's own result, but
is not fused. `tests/conformance/publish.py` writes this page.

Each entry runs in those of float32, bfloat16, int64 and bool that it supports. It has three seeded samples for each on
the CPU, one of them not contiguous, and one on the GPU. Each sample is compiled afresh with `fullgraph=True`, must be
seen to run a plan, and is held to the [numerical contract](usage.md#numerical-contract) and to eager's strides,
aliasing and mutation. [Testing](testing.md#flybacks-own-suites) has the commands.
"""


def state_of(samples, has_fault):
    passed = [sample for sample in samples if sample["outcome"] == "passed"]
    with_fallbacks = sum(bool(sample["fallbacks"]) for sample in passed)
    if has_fault:
        return "FAILED"
    if not passed:
        return "untested"
    if with_fallbacks:
        return "fallback" if with_fallbacks == len(passed) else "partly"
    return "compiled" if any(sample["kernels"] or sample["library_calls"] for sample in passed) else "view"


def summarise(records):
    """The device of a run, and its summary."""
    import database

    samples, faulty = defaultdict(list), {job.split()[0] for job in campaign.faults(records)}
    for job, record in records.items():
        samples[job.split()[0]] += record.get("samples", [])
    first = next(record for record in records.values() if "torch" in record)
    device = first["job"].split()[2]
    if first["torch"] == database.TORCH_VERSION and (missing := set(database.jobs(device)) - set(records)):
        sys.exit(f"the run is not whole: it lacks {len(missing)} jobs, such as {min(missing)!r}")
    entries = {}
    for name in sorted(samples):
        ops = {op for sample in samples[name] for op, _ in sample.get("fallbacks", [])}
        entries[name] = [state_of(samples[name], name in faulty), *sorted(ops)]
    outcomes = Counter(sample["outcome"] for entry in samples.values() for sample in entry)
    return device, {"machine": first["machine"], "torch": first["torch"], "samples": outcomes, "entries": entries}


def save(device, summary):
    """With a line for each entry, so that a diff shows what changed."""
    entries = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in summary["entries"].items())
    head = json.dumps({key: value for key, value in summary.items() if key != "entries"})
    SUMMARIES.mkdir(exist_ok=True)
    (SUMMARIES / f"{device}.json").write_text(f'{head[:-1]}, "entries": {{\n{entries}\n}}}}\n')


def load(device):
    return json.loads((SUMMARIES / f"{device}.json").read_text())


def table(header, rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])


def page():
    summaries = [load(device) for device in DEVICES]
    entries = [summary["entries"] for summary in summaries]
    samples = [Counter(summary["samples"]) for summary in summaries]
    runs = table(
        ["Samples", *(f"{summary['machine']}, torch {summary['torch']}" for summary in summaries)],
        [
            ["Passed", *(counts["passed"] for counts in samples)],
            ["Failed", *(counts["failed"] for counts in samples)],
            ["Set aside, since `aot_eager` does no better", *(counts["tracing fails"] for counts in samples)],
            ["Set aside, for no eager result or no graph", *(c["eager fails"] + c["no graph"] for c in samples)],
        ],
    )
    totals = table(
        ["State", *DEVICES.values(), "Meaning"],
        [
            [state, *(sum(row[0] == state for row in rows.values()) for rows in entries), meaning]
            for state, meaning in STATES.items()
        ],
    )
    rows = []
    for name in sorted(set().union(*entries), key=lambda name: (name.lower(), name)):
        found = [of_device.get(name, [""]) for of_device in entries]
        ops = sorted({op.split(".")[1] for row in found for op in row[1:] if op.startswith("aten.")})
        rows.append([f"`{name}`", *(row[0] for row in found), ", ".join(f"`{op}`" for op in ops)])
    by_entry = table(["Entry", *DEVICES.values(), "Left to PyTorch"], rows)
    heading = "## Entries\n\nA blank means that the run had no such entry.\n"
    return "\n".join([INTRODUCTION, runs, totals, heading, by_entry])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="*", help="files that run.py --results wrote")
    for path in parser.parse_args().results:
        save(*summarise(campaign.read_records(path) or sys.exit(f"{path} holds no results")))
    PAGE.write_text(page())


if __name__ == "__main__":
    main()
