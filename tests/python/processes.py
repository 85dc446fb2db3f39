"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import textwrap

TIMEOUT_SECONDS = 300


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        check=False,
    )


def run_script(script, **environment):
    """Returns what the script prints, which must succeed."""
    result = run_python("-c", textwrap.dedent(script), **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def torchrun(ranks, *arguments, **environment):
    """The same for a job whose ranks meet on the loopback address."""
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting
    result = run_python(*launcher, *map(str, arguments), **loopback, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
