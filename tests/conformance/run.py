"""Holds flyback to PyTorch's operator samples.

python tests/conformance/run.py --workers 2 --results build/operators-cpu.jsonl
python tests/conformance/run.py --only 'special\\..*' --show
"""

import argparse
import os
import re
import shlex
import sys

import campaign
import database
from operator_verdicts import judge


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    campaign.add_options(parser)
    parser.add_argument("--only", type=re.compile, metavar="REGEX", help="the entries whose names contain a match")
    parser.add_argument("--dtype", choices=database.DTYPES, action="append")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples")
    parser.add_argument("--extremes", action="store_true", help="one sample, with NaN, infinities and zeros put in")
    parser.add_argument("--show", action="store_true", help="print each sample's outcome")
    return parser.parse_args()


def show(job, record):
    for sample in record.get("samples", []):
        notes = [f"{op}: {reason}" for op, reason in sample.get("fallbacks", [])]
        notes += [f"{key}: {sample[key]}" for key in ("kernels", "error", "aot_eager") if key in sample]
        print(f"{job}: {sample['sample']}\n  {sample['outcome']}; {'; '.join(notes)}")


def how_to_repeat(job):
    name, dtype, device, rest = job.split(maxsplit=3)
    only = shlex.quote(f"^{re.escape(name)}$")
    return f"python {os.path.relpath(__file__)} --only {only} --dtype {dtype} --device {device} --seed {rest}"


def main():
    options = parse_arguments()
    jobs = [
        job + " --extremes" * options.extremes
        for job in database.jobs(options.device, options.seed, options.dtype or database.DTYPES)
        if not options.only or options.only.search(job.split()[0])
    ]
    if not jobs:
        sys.exit("no entry of the database matches")
    records = campaign.run(jobs, judge, options)
    for job, record in records.items() if options.show else ():
        show(job, record)
    for job in campaign.faults(records):
        print(f"{records[job]['verdict']}: {how_to_repeat(job)}")
    print(f"{len(records)} pairs of an entry and a dtype on {options.device}: {campaign.tally(records)}")
    return 1 if campaign.faults(records) else 0


if __name__ == "__main__":
    sys.exit(main())
