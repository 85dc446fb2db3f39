"""Runs a plan that was made for a GPU on CPU tensors, with its kernels under Triton's interpreter."""

import functools
import linecache

import mended_interpreter
from plan_walker import CannotWalk, Walk, WalkedGraph, check_guard, span_of

from flyback._triton import host_descriptor
from flyback._triton_toolchain import toolchain


@functools.cache
def kernel_in(text, name):
    path = f"<generated {hash(text)}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    scope = {"__name__": "generated"}
    exec(compile(text, path, "exec"), scope)
    return scope[name]


class InterpretedGraph(WalkedGraph):
    def __init__(self, *arguments, **options):
        super().__init__(_InterpretedWalk, *arguments, **options | {"triton": toolchain()})


class _InterpretedWalk(Walk):
    def _launch(self, launch):
        kernel, grid = self._plan.kernels[launch.kernel], tuple(self._sizes(launch.grid))
        if kernel.triton is None:
            raise CannotWalk(f"{kernel.name} is not in Triton")
        if 0 in grid:
            return
        mended_interpreter.allowed.clear()
        maps = iter(launch.maps)
        arguments = [self._argument(each, launch.arguments[each.argument], maps) for each in kernel.triton.formals]
        kernel_in(kernel.source, kernel.name)[grid](*arguments)

    def _argument(self, formal, argument, maps):
        parameter, value = formal.parameter, self._size(argument.value)
        if argument.buffer < 0:
            check_guard(formal.name, parameter, value)
            return value
        whole = self._buffers[argument.buffer]
        span = span_of(whole)
        mended_interpreter.allowed.append((whole.data_ptr(), whole.data_ptr() + span * whole.element_size()))
        start = whole.detach().as_strided([max(span - value, 0)], [1], whole.storage_offset() + min(value, span))
        if parameter.kind != "map":
            return start
        sizes, (stride,) = map(self._sizes, next(maps)[:2])
        return host_descriptor(start, sizes, [stride // whole.element_size(), 1], formal.block)
