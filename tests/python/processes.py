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
