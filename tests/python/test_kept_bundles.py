"""Bundles that earlier releases wrote must run for good. Never change or remove one; add one for each new format.

The one from torch 2.11 has only sm_80 for a GPU, so a newer chip runs its PTX.

To add one: python tests/python/test_kept_bundles.py
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from bundles import on
from torch import nn

import flyback
from flyback.testing import assert_close, instantiate_device_type_tests, parametrize

FOLDER = Path(__file__).parent / "kept_bundles"


class Kept(nn.Module):
    """Has each kind of step and routine. Its weights are the same under any release of PyTorch."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(2, 4, 3, padding=1), nn.Linear(4, 4)
        self.register_buffer("seen", torch.zeros(3, 4))
        for parameter in self.parameters():
            parameter.data = (torch.arange(parameter.numel()) * 7 % 11 - 5).view_as(parameter) / 16

    def forward(self, image, slot):
        features = F.gelu(self.linear(self.conv(image).mean((2, 3))))
        self.seen.index_add_(0, slot[None], features.sum(0, keepdim=True))
        signed = torch.cond(features.sum() > 1, torch.sin, torch.neg, (features,))
        _, halved = torch.while_loop(lambda i, x: i < slot, lambda i, x: (i + 1, x / 2), (slot * 0, signed))
        count = slot.item()
        torch._check(count >= 0)
        return {"halved": halved, "seen": self.seen, "steps": torch.arange(count), "rows": image.shape[0]}


def arguments(rows, slot):
    return (torch.arange(rows * 60) * 5 % 13 - 4).view(rows, 2, 5, 6) / 4, torch.tensor(slot)


class TestKeptBundles:
    @parametrize("name", sorted(path.stem for path in FOLDER.glob("*.flyback")), name_fn=str)
    def test_runs(self, device, name):
        bundle, eager = flyback.load(FOLDER / f"{name}.flyback", device, verify=True), Kept()
        for args in (arguments(1, 2), arguments(9, 0), arguments(2, 2)):
            with torch.no_grad():
                assert_close(on("cpu", bundle(*on(device, args))), eager(*args), rtol=1e-5, atol=1e-5)


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    path = FOLDER / f"format-1-torch-{torch.__version__.partition('+')[0]}.flyback"
    shapes = ({0: torch.export.Dim("rows", max=64)}, None)
    flyback.export(Kept(), arguments(3, 1), path, dynamic_shapes=shapes, target=["cpu", "sm_80", "sm_90"])
else:
    instantiate_device_type_tests(TestKeptBundles, globals())
