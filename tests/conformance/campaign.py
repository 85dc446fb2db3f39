"""Runs many jobs in worker processes, so that a crash or a hang is only a result, and a stopped run can resume.

A job is a string. Its record is a dict, with a "verdict" that is a fault if it is one of FAULTS.
"""

import json
import multiprocessing
import os
import sys
import time
import zlib
from collections import Counter, deque
from importlib.metadata import version
from multiprocessing.connection import wait
from pathlib import Path

import flyback

FAULTS = ("failed", "crashed", "hung")
JOBS_PER_WORKER = 500  # PyTorch's caches grow with each compile.
PROGRESS_SECONDS = 10

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Idle threads would spin on other workers' cores.


def add_options(parser):
    def positive(text):
        return int(text) if int(text) > 0 else parser.error(f"{text} is not a positive number")

    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--workers", type=positive, default=1)
    parser.add_argument("--results", type=Path, help="a file of JSON lines to add to, and to resume from")
    parser.add_argument("--timeout", type=positive, default=300, help="seconds after which a job counts as hung")


def _serve(connection, judge, device):
    import torch

    torch.set_num_threads(2)
    torch.ones(1, device=device)
    connection.send(None)
    while True:
        connection.send(judge(connection.recv()))


class _Worker:
    """Says None once it has started, and then answers each job with its record."""

    def __init__(self, judge, options):
        # A fork starts at once, but cannot use CUDA.
        context = multiprocessing.get_context("fork" if options.device == "cpu" else "spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, judge, options.device), daemon=True)
        self.process.start()
        theirs.close()
        self.timeout, self.job, self.jobs_given, self.since = options.timeout, None, 0, time.monotonic()

    def give(self, job):
        self.job, self.jobs_given, self.since = job, self.jobs_given + 1, time.monotonic()
        self.connection.send(job)

    def has_news(self):
        return self.connection.poll() or (self.job is not None and time.monotonic() - self.since > self.timeout)

    def news(self):
        if not self.connection.poll():
            return {"verdict": "hung", "detail": f"no answer in {self.timeout} s"}
        try:
            return self.connection.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            if self.job is None:
                sys.exit("a worker could not start; its error is above")
            return {"verdict": "crashed", "detail": f"the worker ended with status {self.process.exitcode}"}

    def stop(self):
        self.process.kill()
        self.process.join()


def _records_as_they_come(jobs, judge, options):
    waiting = deque(jobs)
    workers = [_Worker(judge, options) for _ in range(min(options.workers, len(waiting)))]
    while workers:
        wait([worker.connection for worker in workers], timeout=1)
        for worker in filter(_Worker.has_news, workers.copy()):
            record = worker.news()
            if record:
                yield {"job": worker.job, "seconds": round(time.monotonic() - worker.since, 2), **record}
            # A fault may have damaged the process, and the next job should not take the blame.
            is_fit = worker.jobs_given < JOBS_PER_WORKER and not (record and record["verdict"] in FAULTS)
            if waiting and is_fit:
                worker.give(waiting.popleft())
                continue
            worker.stop()
            workers.remove(worker)
            if waiting:
                workers.append(_Worker(judge, options))


def read_records(path):
    """The last record of each job."""
    if not (path and path.exists()):
        return {}
    text = path.read_text()
    whole_lines = text[: text.rfind("\n") + 1]
    if whole_lines != text:  # The run was stopped while it wrote.
        path.write_text(whole_lines)
    return {record["job"]: record for record in map(json.loads, whole_lines.splitlines())}


def tally(records):
    counts = Counter(record["verdict"] for record in records.values())
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def faults(records):
    return [job for job, record in records.items() if record["verdict"] in FAULTS]


def build_stamp():
    """Differs for any other flyback or PyTorch."""
    package = Path(flyback.__file__).parent
    files = [*sorted(package.rglob("*.py")), Path(flyback._core.__file__)]
    return f"{zlib.crc32(b''.join(map(Path.read_bytes, files))):08x} {version('torch')}"


def run(jobs, judge, options):
    """Returns each job's record. Of those that this build has left in the results file, only faults run again."""
    build = build_stamp()
    earlier = {job: record for job, record in read_records(options.results).items() if record.get("build") == build}
    records = {job: earlier[job] for job in jobs if job in earlier and earlier[job]["verdict"] not in FAULTS}
    remaining = [job for job in jobs if job not in records]
    if options.results:
        options.results.parent.mkdir(parents=True, exist_ok=True)
    start = shown = time.monotonic()
    for done, record in enumerate(_records_as_they_come(remaining, judge, options), 1):
        record["build"] = build
        records[record["job"]] = record
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(record), file=file)
        if record["verdict"] in FAULTS:
            print(f"{record['job']} {record['verdict']}: {record['detail']}", flush=True)
        if (now := time.monotonic()) - shown > PROGRESS_SECONDS:
            shown, minutes_left = now, (now - start) / done * (len(remaining) - done) / 60
            print(f"{len(records)}/{len(jobs)}: {tally(records)}; {minutes_left:.0f} min left", flush=True)
    return {job: records[job] for job in jobs}
