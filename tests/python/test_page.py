"""explain's report of the backward pass, and its HTML page."""

import re
from html.parser import HTMLParser

import torch
import torch.nn.functional as F

import flyback
from flyback.testing import instantiate_device_type_tests

HOSTILE = "</pre><script>alert(1)</script><img src=x>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data + "\n"


def loss(x, gain):
    hidden = F.dropout(F.layer_norm(x, gain.shape, gain), 0.1)  # </pre><script>alert(1)</script><img src=x>
    return hidden.sort().values.square().sum()  # </pre><script>alert(1)</script><img src=x>


def arguments(device):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in [(512, 256), (256,)]]


class TestPage:
    def test_the_backward_is_reported_though_it_did_not_run(self, device):
        x, gain = arguments(device)
        report = flyback.explain(loss, x, gain)
        assert not any("backward" in op for kernel in report.kernels for op in kernel.ops)
        assert any("aten.native_layer_norm_backward.default" in kernel.ops for kernel in report.backward.kernels)
        assert "\nBackward:\n  Graphs: 1\n" in str(report)
        assert x.grad is None

    def test_a_backward_that_ran_is_with_the_rest(self, device):
        x, gain = arguments(device)
        report = flyback.explain(lambda: loss(x, gain).backward())
        assert any("aten.native_layer_norm_backward.default" in kernel.ops for kernel in report.kernels)
        assert report.backward is None
        assert x.grad is not None

    def test_it_shows_lines_code_bytes_times_and_fallbacks_as_text(self, device, tmp_path):
        report = flyback.explain(loss, *arguments(device))
        page = Page(report.save_html(tmp_path / "report.html"))
        assert HOSTILE in page.text
        assert not page.tags & {"script", "img", "link", "a", "iframe"}
        assert not page.attributes & {"src", "href"}
        for kernel in report.kernels + report.backward.kernels:
            assert kernel.source in page.text
            assert all(line in page.text for line in kernel.locations)
        assert all(fallback.reason in page.text for fallback in report.fallbacks)
        assert "aten.sort" in page.text
        shares = [int(share) for share in re.findall(r"MB\n[\d,.]+ µs\n(\d+)%", page.text)]
        assert len(shares) >= 2


def test_bytes_count_each_element_once():
    x, row = torch.randn(100, 30), torch.randn(30)
    (kernel,) = flyback.explain(lambda x, row: (x * row).softmax(-1), x, row).kernels
    assert kernel.bytes_moved == 2 * x.nbytes + row.nbytes


def test_kernels_for_another_machine_are_not_timed(tmp_path):
    report = flyback.explain(loss, *arguments("cpu"), target="sm_90")
    text = Page(report.save_html(tmp_path / "report.html")).text
    assert "not timed" in text
    assert "µs" not in text


instantiate_device_type_tests(TestPage, globals())
