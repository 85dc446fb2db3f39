"""Compares many random programs with eager, each in a worker process so that a crash or a hang is only a result.

python tests/python/run_random_programs.py 0:5000 --workers 8 --results random.jsonl
python tests/python/run_random_programs.py 1234 --show
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
import time
from collections import Counter, deque
from multiprocessing.connection import wait
from pathlib import Path

GOOD = ("passed", "excused")
PROGRAMS_PER_WORKER = 500  # PyTorch's caches grow with each compile.
PROGRESS_SECONDS = 10


def serve(connection, device):
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Idle threads would spin on other workers' cores.
    import torch
    from random_verdicts import judge

    torch.set_num_threads(2)
    torch.ones(1, device=device)
    connection.send(None)
    with contextlib.suppress(EOFError):
        while True:
            connection.send(judge(connection.recv(), device))


class Worker:
    """Says None once it has started, and then answers each seed with its result."""

    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, options.device), daemon=True)
        self.process.start()
        theirs.close()
        self.timeout, self.seed, self.programs, self.since = options.timeout, None, 0, time.monotonic()

    def give(self, seed):
        self.seed, self.programs, self.since = seed, self.programs + 1, time.monotonic()
        self.connection.send(seed)

    def has_news(self):
        return self.connection.poll() or (self.seed is not None and time.monotonic() - self.since > self.timeout)

    def news(self):
        if not self.connection.poll():
            return {"verdict": "hung", "detail": f"no answer in {self.timeout:g} s"}
        try:
            return self.connection.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            if self.seed is None:
                sys.exit("a worker could not start; its error is above")
            return {"verdict": "crashed", "detail": f"the worker ended with status {self.process.exitcode}"}

    def stop(self):
        self.connection.close()
        self.process.join(5)
        self.process.kill()
        self.process.join()


def results_of(seeds, options):
    """Yields each seed's result as it arrives."""
    waiting = deque(seeds)
    workers = [Worker(options) for _ in range(min(options.workers, len(waiting)))]
    while workers:
        wait([worker.connection for worker in workers], timeout=min(options.timeout, 1))
        for worker in filter(Worker.has_news, workers.copy()):
            result = worker.news()
            if result:
                seconds = round(time.monotonic() - worker.since, 2)
                yield {"seed": worker.seed, "device": options.device, "seconds": seconds, **result}
            # A fault may have damaged the process, and the next program should not take the blame.
            is_fit = worker.programs < PROGRAMS_PER_WORKER and (not result or result["verdict"] in GOOD)
            if waiting and is_fit:
                worker.give(waiting.popleft())
                continue
            worker.stop()
            workers.remove(worker)
            if waiting:
                workers.append(Worker(options))


def earlier_results(options):
    """The last result of each seed. Faults are left out, so that a run after a fix tries them again."""
    if not (options.results and options.results.exists()):
        return {}
    text = options.results.read_text()
    whole_lines = text[: text.rfind("\n") + 1]
    if whole_lines != text:  # The run was stopped while it wrote.
        options.results.write_text(whole_lines)
    records = map(json.loads, whole_lines.splitlines())
    last = {record["seed"]: record for record in records if record["device"] == options.device}
    return {seed: record for seed, record in last.items() if seed in options.seeds and record["verdict"] in GOOD}


def tally(results):
    counts = Counter(result["verdict"] for result in results.values())
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in (*GOOD, "failed", "crashed", "hung"))


def how_to_repeat(seed, device):
    return f"python {os.path.relpath(__file__)} {seed} --device {device} --show"


def seed_range(text):
    first, colon, end = text.partition(":")
    seeds = range(int(first), int(end) if colon else int(first) + 1)
    if not seeds:
        raise argparse.ArgumentTypeError(f"{text} holds no seed")
    return seeds


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", type=seed_range, help="SEED, or FIRST:END without END")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--results", type=Path, help="a file of JSON lines to add to, and to resume from")
    parser.add_argument("--timeout", type=float, default=300, help="seconds after which a program counts as hung")
    parser.add_argument("--show", action="store_true", help="print each program, and why one was excused")
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    return options


def main():
    options = parse_arguments()
    results = earlier_results(options)
    seeds = [seed for seed in options.seeds if seed not in results]
    start = shown = time.monotonic()
    for done, result in enumerate(results_of(seeds, options), 1):
        seed = result["seed"]
        results[seed] = result
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
        if options.show:
            from random_programs import random_program

            print(random_program(seed))
        if options.show or result["verdict"] not in GOOD:
            print(f"seed {seed} {result['verdict']}\n{result.get('detail', '')}", flush=True)
        if (now := time.monotonic()) - shown > PROGRESS_SECONDS:
            shown, minutes_left = now, (now - start) / done * (len(seeds) - done) / 60
            print(f"{len(results)}/{len(options.seeds)}: {tally(results)}; {minutes_left:.0f} min left", flush=True)
    faults = sorted(seed for seed, result in results.items() if result["verdict"] not in GOOD)
    for seed in faults:
        print(f"{results[seed]['verdict']}: {how_to_repeat(seed, options.device)}")
    print(f"{len(results)} programs on {options.device}: {tally(results)}. Excused means that aot_eager fails alike.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
