"""Exports small models, and holds their bundles to eager."""

import copy

import torch

import flyback
from flyback.testing import _contract


class Function(torch.nn.Module):
    """A module of a function, which takes the module and then the arguments."""

    def __init__(self, function, **state):
        super().__init__()
        self.function = function
        for name, value in state.items():
            self.register_buffer(name, value) if isinstance(value, torch.Tensor) else self.add_module(name, value)

    def forward(self, *args):
        return self.function(self, *args)


def target_of(device):
    """One instruction set builds in half the time of two."""
    if device == "cuda":
        return "sm_{}{}".format(*torch.cuda.get_device_capability())
    return f"cpu-{flyback._core.host_isa()}"


def on(device, tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def exported(folder, device, model, *args, dynamic_shapes=None):
    """Traces on the CPU, as a machine with no GPU would."""
    if dynamic_shapes is not None and isinstance(model, Function):
        dynamic_shapes = (dynamic_shapes,)
    path = folder / "model.flyback"
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        flyback.export(model.eval(), args, path, dynamic_shapes=dynamic_shapes, target=target_of(device))
    return flyback.load(path)


def assert_matches(bundle, device, model, *args):
    """Against eager on the CPU, by the numerical contract."""
    with torch.no_grad():
        precise = copy.deepcopy(model).double()(*_contract.in_float64(args))
        expected = model(*_contract.copied(args))
    got = on("cpu", bundle(*on(device, args)))
    _contract.assert_same_types(got, expected, "output")
    _contract.assert_same_values(got, expected, precise, "output")
