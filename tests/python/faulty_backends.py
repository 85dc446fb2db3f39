"""Backends with one fault each. All run the graph in eager, and are right while `mended` is set."""

import contextlib
from unittest import mock

import torch

from flyback import _backend

mended = False


def is_call(node, name):
    return getattr(node, "op", "").startswith("call_") and getattr(node.target, "__name__", node.target) == name


def run(gm, name, spoil, when=lambda node: True):
    """Passes the results of the ops of that name through `spoil`, along with their operands."""

    class Spoiling(torch.fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            is_hit = not mended and is_call(node, name) and when(node)
            return spoil(result, *self.fetch_args_kwargs_from_env(node)[0]) if is_hit else result

    return lambda *args: Spoiling(gm).run(*args)


def wrong_sine(gm, example_inputs):
    return run(gm, "sin", lambda result, x: result + 1)


def wrong_cosine_after_a_sine(gm, example_inputs):
    def follows_a_sine(node):
        return any(is_call(operand, "sin") or follows_a_sine(operand) for operand in node.all_input_nodes)

    return run(gm, "cos", lambda result, x: result + 1, follows_a_sine)


def wrong_at_an_offset_with_gaps(gm, example_inputs):
    return run(gm, "sin", lambda result, x: result + (x.storage_offset() > 0 and x.stride(-1) == 2))


def writes_twice(gm, example_inputs):
    return run(gm, "add_", lambda result, x, other: x.add_(other))


def wrong_for_shared_memory(gm, example_inputs):
    return run(gm, "mul", lambda result, x, y: result + (y.data_ptr() - x.data_ptr() == x.element_size()))


def wrong_gradient(gm, example_inputs):
    return run(gm, "sin", lambda result, x: result + (x - x.detach()))


def keeps_its_first_size(gm, example_inputs):
    sizes = []

    def spoil(result, x):
        sizes.append(len(x))
        return result + (len(x) != sizes[0])

    return run(gm, "sin", spoil)


def refuses_sine_and_tanh(gm, example_inputs):
    for name, error in [("sin", "cannot lower a sine"), ("tanh", "the schedule is empty")]:
        if not mended and any(is_call(node, name) for node in gm.graph.nodes):
            raise NotImplementedError(error)
    return gm.forward


def wrong_sine_and_strides_of_cosine(gm, example_inputs):
    for node in gm.graph.nodes:
        if is_call(node, "cos"):
            node.op, node.target = "call_function", lambda x: x.cos().mT.contiguous().mT
    return wrong_sine(gm, example_inputs)


@contextlib.contextmanager
def flyback_with_wrong_sinh():
    table = _backend.decompositions() | {torch.ops.aten.sinh.default: torch.cosh}
    with mock.patch.object(_backend, "decompositions", lambda *_: table):
        yield
