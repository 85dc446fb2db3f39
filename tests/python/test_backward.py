import torch
import torch.nn.functional as F
from counts import SOME
from torch.utils.checkpoint import checkpoint

from flyback.testing import assert_close, assert_compiles, instantiate_device_type_tests


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


class TestBackward:
    def test_pointwise_ops_and_broadcasts(self, device):
        assert_compiles(
            lambda x, y: (x * y).sin().sum(1) + x.exp().mean(), *leaves(device, (6, 19), (19,)), kernels=SOME, grad=True
        )

    def test_small_classifier(self, device):
        def fn(table, gain, weight, tokens, labels):
            hidden = F.gelu(F.layer_norm(F.embedding(tokens, table), [24], gain))
            return F.cross_entropy(F.linear(hidden, weight), labels)

        indices = torch.randint(11, (2, 17), device=device)
        weights = leaves(device, (11, 24), (24,), (11, 24))
        assert_compiles(fn, *weights, *indices, grad=True, kernels=SOME, fallbacks=None)

    def test_convolution_and_attention(self, device):
        def fn(image, weight):
            rows = F.max_pool2d(F.conv2d(image, weight, padding=1).relu(), 2)
            return F.scaled_dot_product_attention(rows, rows, rows, is_causal=True)

        assert_compiles(fn, *leaves(device, (2, 3, 8, 16), (4, 3, 3, 3)), grad=True, fallbacks=None)

    def test_dynamic_sizes(self, device):
        fn = lambda x, w: (torch.cat([x, x]).flatten(0, 1) @ w).tanh()[1:]
        calls = [leaves(device, (b, n, 6), (6, 4)) for b, n in [(2, 5), (3, 7)]]
        assert_compiles(fn, *calls[0], then=calls[1:], grad=True, dynamic=True, fallbacks=None)

    def test_inputs_that_need_or_get_no_gradient(self, device):
        def fn(x, unused, count):
            count.add_(1)
            return x.cos() * count, unused.detach() + 1, x.argmax()

        assert_compiles(fn, *leaves(device, (9,), (9,)), torch.ones(9, device=device), kernels=SOME, grad=True)

    def test_dropout_mask_is_the_same_in_both_passes(self, device):
        def fn(x, y):
            return checkpoint(lambda t: F.dropout(t, 0.5), x, use_reentrant=False), F.dropout(y, 0.5)

        x, y = (torch.ones(200, device=device, requires_grad=True) for _ in range(2))
        outputs = torch.compile(fn, backend="flyback", fullgraph=True)(x, y)
        assert all(0 < output.count_nonzero() < 200 for output in outputs)
        assert_close(torch.autograd.grad(sum(outputs).sum(), [x, y]), outputs)


instantiate_device_type_tests(TestBackward, globals())
