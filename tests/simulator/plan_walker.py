"""Runs a plan that was made for an H100 on CPU tensors. A subclass says how a kernel is launched."""

import torch
from torch.utils import _pytree as pytree

from flyback import _core
from flyback._saving import plan as steps
from flyback._schemas import DTYPES

TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
SEED, OFFSET = 0x1234_5678_9ABC, 4 << 32


class CannotWalk(Exception):
    """The plan holds a kernel of another kind, or a guard fails, after which only the real runner compiles again."""


def span_of(tensor):
    """The elements from its first to its last."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in dims) if tensor.numel() else 0


def check_guard(name, parameter, value):
    """For a parameter that takes no buffer."""
    is_taken_for_1 = parameter.kind == "size" and parameter.passed_bytes == 0
    if (parameter.multiple_of_16 and value % 16) or (is_taken_for_1 and value != 1):
        raise CannotWalk(f"{name} is {value}")


class WalkedGraph:
    """Takes the place of a CompiledGraph. Its kernels are built for sm_90 all the same."""

    def __init__(self, new_walk, graph, cuda_device, constants, *, callee_of, **options):
        options |= {"target": "sm_90"}
        self._compiled = _core.CompiledGraph(graph, cuda_device, constants, callee_of=callee_of, **options)
        self._new_walk, self._plan = new_walk, self._compiled.plan()
        self._constants, self._callee_of = constants, callee_of
        self.runs, self.runnable = 0, True

    def __getattr__(self, name):
        return getattr(self._compiled, name)

    def __call__(self, inputs):
        self.runs += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self._new_walk(self._plan, self._callee_of).outputs([*inputs, *self._constants])

    def call_unboxed(self, *inputs):
        return self(inputs)


class Walk:
    """One call of a plan. A subclass adds `_launch`."""

    def __init__(self, plan, callee_of):
        self._plan, self._callee_of = plan, callee_of
        self._buffers, self._symbols = {}, {}

    def outputs(self, inputs):
        self._bind(self._plan.inputs, inputs)
        for step in self._plan.steps:
            getattr(self, f"_{type(step).__name__.lower()}")(step)
        made = {}
        return [made.setdefault(self._key(output), self._operand(output)) for output in self._plan.outputs]

    def _size(self, size):
        return size.evaluate(self._symbols)

    def _sizes(self, sizes):
        return [self._size(size) for size in sizes]

    def _layout(self, layout):
        return self._sizes(layout.sizes), self._sizes(layout.strides), self._size(layout.offset)

    def _key(self, output):
        return repr((output.buffer, self._layout(output.layout))) if isinstance(output, steps.TensorRef) else id(output)

    def _bind(self, bindings, values):
        found = {}
        for binding, value in zip(bindings, values, strict=True):
            pairs = [(binding.integer, value)] if binding.kind == "integer" else []
            if binding.kind in ("tensor", "object"):
                self._buffers[binding.buffer] = value
            if binding.kind == "tensor":
                layout = self._plan.buffers[binding.buffer].layout
                pairs = zip([*layout.sizes, *layout.strides], [*value.shape, *value.stride()], strict=True)
            for size, number in pairs:
                found.setdefault(size.symbol, number)
        found.pop(None, None)
        self._symbols = found | self._symbols

    def _operand(self, operand):
        if isinstance(operand, _core.Expr):
            return self._size(operand)
        if not isinstance(operand, steps.TensorRef):
            return operand and self._buffers[operand.buffer]
        whole, layout = self._buffers[operand.buffer], self._layout(operand.layout)
        if layout == self._layout(self._plan.buffers[operand.buffer].layout):
            return whole
        return whole.as_strided(*layout[:2], whole.storage_offset() + layout[2])

    def _allocate(self, step):
        dtype, _, layout = self._plan.buffers[step.buffer]
        tensor = self._buffers[step.buffer] = torch.empty_strided(*self._layout(layout)[:2], dtype=TORCH_DTYPES[dtype])
        tensor.untyped_storage().fill_(0xFF)  # NaN or -1, wherever a kernel fails to write

    def _reuse(self, step):
        source = self._buffers.pop(step.source)
        sizes, strides, _ = self._layout(self._plan.buffers[step.buffer].layout)
        self._buffers[step.buffer] = source.new_empty(0).set_(source.untyped_storage(), 0, sizes, strides)

    def _release(self, step):
        del self._buffers[step.buffer]

    def _matmul(self, step):
        product = self._operand(step.a).double() @ self._operand(step.b).double()
        self._operand(step.out).copy_(product + self._operand(step.bias) if step.bias else product)

    def _hostcall(self, step):
        if step.reserves_random:
            return self._bind(step.results, [SEED, OFFSET, -1])
        function, *arguments = self._callee_of(step.callee)
        args, kwargs = pytree.tree_map_only(
            _core.Slot, lambda slot: self._operand(step.operands[slot.index]), arguments
        )
        results = pytree.tree_leaves(function(*args, **kwargs)) if step.results else [function(*args, **kwargs)][:0]
        self._bind(step.results, results)
        for binding, result in zip(step.results, results, strict=True):
            if binding.kind == "tensor" and result.layout == torch.strided and result.numel():
                sizes, strides, _ = self._layout(self._plan.buffers[binding.buffer].layout)
                if list(result.stride()) != strides:
                    self._buffers[binding.buffer] = result.new_empty_strided(sizes, strides).copy_(result)
