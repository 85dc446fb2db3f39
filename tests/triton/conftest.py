import os
import shutil
import tempfile
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption(
        "--keep-bundles", type=Path, metavar="FOLDER", help="keep the exported bundles, in a subfolder for this Triton"
    )
    parser.addoption(
        "--kept-bundles", type=Path, metavar="FOLDER", help="run these on the GPU, in place of newly exported ones"
    )


def pytest_configure(config):
    folder = tempfile.mkdtemp(prefix="flyback-triton-tests-")
    os.environ["TRITON_CACHE_DIR"] = folder
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
