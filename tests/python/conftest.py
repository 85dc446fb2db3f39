import functools
import os
import shutil
import tempfile

import pytest
import torch

from flyback import _options


def pytest_addoption(parser):
    parser.addoption("--codegen", choices=["cuda", "triton"], help="the default of flyback's option, for a GPU's tests")


def pytest_configure(config):
    if codegen := config.getoption("codegen", None):
        _options.Options = functools.partial(_options.Options, codegen=codegen)
    os.environ.setdefault("FLYBACK_GRAPH_CACHE", "0")  # so that each test sees its graphs traced and compiled
    if hasattr(config, "workerinput"):  # pytest-xdist's workers inherit the folder, and divide the cores.
        torch.set_num_threads(max(2, torch.get_num_threads() // config.workerinput["workercount"]))
        return
    folder = tempfile.mkdtemp(prefix="flyback-tests-")
    os.environ["FLYBACK_CACHE_DIR"] = folder
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def data_dependent_sizes():
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield
