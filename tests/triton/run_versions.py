"""Runs the export tests against several versions of Triton, each installed in a folder of its own."""

import argparse
import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OLDEST = (3, 1)
TESTS = Path(__file__).parent
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


@functools.cache
def versions_on_index():
    """The minor versions that have a wheel for this Python and this machine."""
    listing = subprocess.run([*PIP, "index", "versions", "triton"], stdout=subprocess.PIPE, text=True, check=True)
    available = listing.stdout.partition("Available versions:")[2].splitlines()[0]
    minors = {(int(major), int(minor)) for major, minor in re.findall(r" (\d+)\.(\d+)", available)}
    return [f"{major}.{minor}" for major, minor in sorted(minors) if (major, minor) >= OLDEST]


def run(version, options):
    """Returns whether all went well."""
    command, environment = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", TESTS], dict(os.environ)
    if version != "installed":
        folder = options.folder.resolve() / version
        if not (folder / "triton").is_dir():
            if version not in versions_on_index():
                print(f"Triton {version}: skipped, as it has no wheel for this Python and this machine", flush=True)
                return True
            install = [*PIP, "install", "--quiet", "--no-deps", "--target", folder]
            subprocess.run([*install, f"triton=={version}.*"], check=True)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        # PyTorch supports only the Triton that it came with.
        command.append(f"--ignore={TESTS / 'test_bundles_on_gpu.py'}")
    if options.keep_bundles:
        command.append(f"--keep-bundles={options.keep_bundles}")
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    report = f"failed\n{done.stdout}" if done.returncode else done.stdout.splitlines()[-1]
    print(f"Triton {version}: {report}", flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", help="such as 3.2, or 'installed'; by default all from 3.1 on")
    parser.add_argument("--folder", type=Path, required=True, help="where the versions are installed")
    parser.add_argument("--keep-bundles", type=Path, metavar="FOLDER", help="keep what each version exports")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.workers) as pool:
        passed = list(pool.map(lambda version: run(version, options), options.versions or versions_on_index()))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
