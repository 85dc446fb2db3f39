"""Compares many random programs with eager.

python tests/conformance/run_random_programs.py 0:5000 --workers 2 --results build/random.jsonl
python tests/conformance/run_random_programs.py 1234 --show
"""

import argparse
import os
import sys

import campaign
from random_programs import random_program
from random_verdicts import judge


def judge_job(job):
    seed, device, codegen = job.split()
    return judge(int(seed), device, options={"codegen": codegen})


def how_to_repeat(seed, device, codegen="cuda"):
    return f"python {os.path.relpath(__file__)} {seed} --device {device} --codegen {codegen} --show"


def seed_range(text):
    first, colon, end = text.partition(":")
    seeds = range(int(first), int(end) if colon else int(first) + 1)
    if not seeds:
        raise argparse.ArgumentTypeError(f"{text} holds no seed")
    return seeds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", type=seed_range, help="SEED, or FIRST:END without END")
    campaign.add_options(parser)
    parser.add_argument("--codegen", default="cuda", choices=["cuda", "triton"], help="the language of GPU kernels")
    parser.add_argument("--show", action="store_true", help="print each program, and why one was excused")
    options = parser.parse_args()
    records = campaign.run([f"{seed} {options.device} {options.codegen}" for seed in options.seeds], judge_job, options)
    for seed, record in zip(options.seeds, records.values(), strict=True) if options.show else ():
        print(f"{random_program(seed)}\n{record['verdict']}\n{record.get('detail', '')}")
    for job in campaign.faults(records):
        print(f"{records[job]['verdict']}: {how_to_repeat(*job.split())}")
    print(f"{len(records)} programs: {campaign.tally(records)}. Excused means that aot_eager fails alike.")
    return 1 if campaign.faults(records) else 0


if __name__ == "__main__":
    sys.exit(main())
