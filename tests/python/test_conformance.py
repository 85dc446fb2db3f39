"""A fixed slice of what tests/conformance/run.py runs, and checks of the judge itself."""

import zlib

import database
import publish
import torch
from operator_verdicts import judge

from flyback.testing import _assert_compiles, instantiate_device_type_tests, ops

SLICE = [entry for name, entry in database.entries().items() if zlib.crc32(name.encode()) % 48 == 0]


class TestOperators:
    @ops(SLICE, allowed_dtypes=[getattr(torch, dtype) for dtype in database.DTYPES])
    def test_samples(self, device, dtype, op):
        name = database.name_of(op)
        record = judge(f"{name} {str(dtype).removeprefix('torch.')} {device} 0")
        assert record["verdict"] != "failed", record["detail"]
        summary = publish.load(device)
        # Another release draws other samples.
        if summary["torch"] == database.TORCH_VERSION and summary["entries"][name][0] in ("compiled", "view"):
            assert not any(sample.get("fallbacks") for sample in record["samples"])


instantiate_device_type_tests(TestOperators, globals())


def test_a_wrong_kernel_fails_its_entry(monkeypatch):
    import_graph = _assert_compiles.import_graph

    def with_cos_for_sin(gm, example_inputs):
        for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default
        return import_graph(gm, example_inputs)

    assert judge("sin float32 cpu 0")["verdict"] == "passed"
    monkeypatch.setattr(_assert_compiles, "import_graph", with_cos_for_sin)
    assert [sample["outcome"] for sample in judge("sin float32 cpu 0")["samples"]] == ["failed"] * 3


def test_an_entry_that_dynamo_leaves_to_eager_does_not_pass():
    with torch.compiler.set_stance("force_eager"):
        assert judge("sin float32 cpu 0")["verdict"] != "passed"


def test_one_sample_is_not_contiguous():
    samples = database.samples("add", "float32", "cpu", 0)
    assert len({sample.index for sample in samples}) == 3
    assert not all(tensor.is_contiguous() for tensor in samples[2].args)


def test_the_page_shows_the_last_runs():
    assert publish.PAGE.read_text() == publish.page()
