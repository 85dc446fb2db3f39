"""Several processes: ranks under torchrun, a cache that they share, and Ctrl-C."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from processes import TIMEOUT_SECONDS, run_script, torchrun

RANKS = Path(__file__).with_name("ranks.py")
COMPILE = """
import torch, flyback
x = torch.arange(9.0)
assert torch.equal(torch.compile(lambda x: x * 3 + 1, backend="flyback")(x), x * 3 + 1)
print(flyback.stats()["kernels_built"])
"""


def test_two_ranks_train_and_build_each_kernel_once(empty_cache):
    ranks = [json.loads(line) for line in torchrun(2, RANKS, "cpu", FLYBACK_GRAPH_CACHE="0").splitlines()]
    assert len(ranks) == 2
    assert sum(rank["kernels_built"] for rank in ranks) == len(list((empty_cache / "entries").iterdir()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_rank_over_nccl_on_cuda():
    assert json.loads(torchrun(1, RANKS, "cuda").splitlines()[-1])["kernel_launches"] > 0


@pytest.fixture
def stuck_build(empty_cache, tmp_path, monkeypatch):
    """A process whose compiler never ends. Later ones get the same compiler, which then works."""
    started, compiler = tmp_path / "started", tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\nif mkdir "{started}" 2>/dev/null; then exec sleep 600; fi\nexec g++ "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n" + COMPILE
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, start_new_session=True) as process:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not started.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        try:
            assert len(list((empty_cache / "claims").iterdir())) == 1
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_rank_that_dies_while_building_blocks_no_other(stuck_build):
    stuck_build.kill()  # its compiler lives on
    stuck_build.wait()
    assert run_script(COMPILE) == "1"


def test_ctrl_c_ends_a_build_and_leaves_the_cache_sound(stuck_build, empty_cache):
    os.kill(stuck_build.pid, signal.SIGINT)
    _, errors = stuck_build.communicate(timeout=30)
    assert errors.splitlines()[-1] == b"KeyboardInterrupt"
    assert not list((empty_cache / "claims").iterdir())
    assert run_script(COMPILE) == "1"
