"""The runner of the long suites."""

import json
import os
import signal
import time
from types import SimpleNamespace

import campaign


def judge(job):
    if job == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "hangs":
        time.sleep(600)
    return {"verdict": "passed", "fresh": True}


def test_it_survives_its_jobs_and_resumes(tmp_path):
    results = tmp_path / "results.jsonl"
    earlier = [
        {"job": "done", "verdict": "passed", "build": campaign.build_stamp()},
        {"job": "mended", "verdict": "failed", "build": campaign.build_stamp()},
        {"job": "stale", "verdict": "passed", "build": "another"},
    ]
    results.write_text("".join(f"{json.dumps(record)}\n" for record in earlier) + '{"job": "cut o')
    options = SimpleNamespace(device="cpu", workers=2, results=results, timeout=3)
    records = campaign.run(["done", "crashes", "hangs", "mended", "stale", "cut off"], judge, options)
    assert [(record["verdict"], "fresh" in record) for record in records.values()] == [
        ("passed", False),
        ("crashed", False),
        ("hung", False),
        ("passed", True),
        ("passed", True),
        ("passed", True),
    ]
    assert campaign.read_records(results) == records
