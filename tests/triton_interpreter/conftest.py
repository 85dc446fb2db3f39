"""These tests have a process to themselves, since Triton settles at import whether it interprets."""

import os

import pytest

os.environ["TRITON_INTERPRET"] = "1"
os.environ["FLYBACK_GRAPH_CACHE"] = "0"


@pytest.fixture(scope="session", autouse=True)
def mended(tmp_path_factory):
    pytest.importorskip("triton")
    import mended_interpreter

    os.environ["FLYBACK_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    mended_interpreter.mend()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """On the CPU the kernels are built for an H100 and interpreted. On a GPU they run as they do for a user."""
    import torch
    from interpreted_graph import InterpretedGraph

    torch.compiler.reset()
    if request.param == "cpu":
        monkeypatch.setattr("flyback._compile.CompiledGraph", InterpretedGraph)
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param
