"""Calls a declared kernel through Triton's JIT, for what no variant was built for."""

import contextvars
import dataclasses
import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flyback import _triton
from flyback._core import DeclaredPlans
from flyback.triton._arguments import given_arguments, map_leaves
from flyback.triton._declaration import (
    Declaration,
    Descriptor,
    Float,
    Tensor,
    Variant,
    dtype_name_of,
    layout_of,
    options_of,
)
from flyback.triton._expressions import Condition, Expression, Integer
from flyback.triton._translation import Translation, check_declaration

if TYPE_CHECKING:
    import torch

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "cdiv": lambda dividend, divisor: -(-dividend // divisor),
    "min": min,
    "max": max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&": operator.and_,
    "|": operator.or_,
}


def jit_plans(declaration: Declaration, dtypes: Sequence[Any]) -> tuple[DeclaredPlans, list[Variant]]:
    """Plans with no steps, which say whether the kernel is right for a call, and the variant to launch for each.

    Each variant serves each of `dtypes`, after those that were declared for it. One with a dtype for each tensor serves
    only those, and only if all of them are among `dtypes`.
    """
    check_declaration(declaration)
    names = [Variant(dtype).dtype for dtype in dtypes]
    mixed = [it for it in declaration.variants if isinstance(it.dtype, Mapping)]
    uniform = [it for it in declaration.variants if not isinstance(it.dtype, Mapping)]
    candidates = [it for it in mixed if all(dtype in names for dtype in it.dtype.values())]
    for name in names:
        own_first = [it for it in uniform if it.dtype == name] + [it for it in uniform if it.dtype != name]
        candidates += [dataclasses.replace(it, dtype=name) for it in own_first]
    bare = (dataclasses.replace(it, multiples_of_16=(), equal_to_1=(), wide=(), unaligned=()) for it in candidates)

    plans = DeclaredPlans()
    variants: list[Variant] = []
    for variant in dict.fromkeys(bare):
        plans.add_to_ask(Translation(declaration, variant).declared)
        variants += [variant] * (len(plans) - len(variants))
    return plans, variants


def launch(kernel: Any, declaration: Declaration, variant: Variant, arguments: Sequence[Any]) -> list["torch.Tensor"]:
    """Launch on arguments that one of the variant's plans took, and return the outputs.

    They are allocated, unless they follow the inputs in `arguments`.
    """
    import torch

    tensors = (argument for argument in arguments if isinstance(argument, torch.Tensor))
    device = next((tensor.device for tensor in tensors), torch.device("cuda"))
    values = _Values(variant, lambda: torch.cuda.get_device_properties(device).multi_processor_count)
    operands = [*declaration.inputs, *declaration.outputs]
    values.bind(operands[: len(arguments)], arguments)
    for output in declaration.outputs[len(arguments) - len(declaration.inputs) :]:
        dtype = getattr(torch, dtype_name_of(output, variant) or "")
        values.bind([output], [torch.empty([values.of(size) for size in output.sizes], dtype=dtype, device=device)])

    grid = tuple(values.of(programs) for programs in declaration.grid)
    if all(grid):
        function = _triton.jit_function(kernel)
        given = given_arguments(declaration, variant, _triton.parameter_names(function))

        def run() -> None:
            triton = importlib.import_module("triton")
            if hasattr(triton, "set_allocator"):
                triton.set_allocator(_allocate_scratch)
            passed = {name: map_leaves(lambda leaf, _: values.of(leaf), value, name) for name, value in given.items()}
            function[grid](**passed, **options_of(variant))

        # Where Triton keeps its allocator in a context variable, the copy leaves the user's own in place.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            contextvars.copy_context().run(run)
    return [values.of(output) for output in declaration.outputs]


def _allocate_scratch(size: int, alignment: int, stream: int | None) -> "torch.Tensor":
    """PyTorch aligns to 512 bytes, and knows the current device and stream."""
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cuda")


class _Values:
    """What a declaration's terms stand for in one call."""

    def __init__(self, variant: Variant, multiprocessors: Callable[[], int]) -> None:
        self._multiprocessors = multiprocessors
        self._symbols = dict(variant.constants)
        self._operands: dict[str, Any] = {}

    def bind(self, operands: Sequence[Tensor | Integer | Float], arguments: Sequence[Any]) -> None:
        sure: list[tuple[Expression, int]] = []
        strides: list[tuple[Expression, int]] = []
        idle_strides: list[tuple[Expression, int]] = []  # No address depends on these, so they may be anything.
        for operand, argument in zip(operands, arguments, strict=True):
            self._operands[operand.name] = argument
            if isinstance(operand, Integer):
                sure.append((operand, operator.index(argument)))
            elif isinstance(operand, Tensor):
                declared_sizes, declared_strides = layout_of(operand)
                sure += zip(declared_sizes, argument.shape, strict=True)
                for declared, size, stride in zip(declared_strides, argument.shape, argument.stride(), strict=True):
                    (idle_strides if size == 1 or 0 in argument.shape else strides).append((declared, stride))
        for expression, value in sure + strides + idle_strides:
            if expression.op == "symbol":
                self._symbols.setdefault(expression.operands[0], value)

    def of(self, term: Any) -> Any:
        if isinstance(term, (Expression, Condition)):
            return self._evaluate(term)
        if isinstance(term, Tensor):
            return self._operands[term.name]
        if isinstance(term, Float):
            return float(self._operands[term.name])
        if isinstance(term, Descriptor):
            sizes, strides, block = ([self.of(it) for it in part] for part in (*layout_of(term.tensor), term.block))
            # TMA has rules even for the stride of a dim of size 1.
            for dim, size in enumerate(sizes):
                if size == 1:
                    strides[dim] = 1 if dim == len(sizes) - 1 else -(-strides[dim] // 16) * 16
            return _triton.host_descriptor(self.of(term.tensor), sizes, strides, block, term.padding)
        return term

    def _evaluate(self, term: Expression | Condition) -> Any:
        op, operands = term.op, term.operands
        if op == "number":
            return operands[0]
        if op == "symbol":
            return self._symbols[operands[0]]
        if op == "stride":
            return self._evaluate(layout_of(operands[0])[1][operands[1]])
        if op == "multiprocessors":
            return self._multiprocessors()
        return _OPERATORS[op](*map(self._evaluate, operands))
