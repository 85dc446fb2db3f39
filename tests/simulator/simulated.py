"""Compiles a function for an H100, and runs its CUDA kernels in the simulator."""

import ctypes
import functools
import itertools
import struct
from unittest import mock

import ptx_simulator
import templates
import torch
from plan_walker import CannotWalk, Walk, WalkedGraph, check_guard, span_of
from ptx_simulator import Buffer, KernelFault, Shape
from templates import ALWAYS, BF16, assert_near, in_float64

from flyback._backend import backend_around
from flyback._compile import compile_graph
from flyback._options import parse_options


class Simulated:
    """Like torch.compile(fn, backend="flyback", fullgraph=True) for an H100, but it takes CPU tensors.

    Each launch takes the next seed from `seed` on. `most_clusters` caps the grid of a persistent template, so that its
    blocks take several tiles. `headers` replace flyback's own, by name. These three may be changed between calls.
    """

    def __init__(self, fn, options=ALWAYS, *, dynamic=False, seed=0, most_clusters=None, headers=None):
        self.seed, self.most_clusters, self.headers = seed, most_clusters, headers
        self.schedules = []  # of each launch that has run
        self.graphs = []
        self._options = parse_options(options)
        backend = backend_around(self._compile, for_gpu=True)
        self._compiled = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    def compile_for(self, *args):
        """Launches nothing. With dynamic sizes, small calls can then run the schedules that large ones get."""
        with mock.patch.multiple(_SimulatedWalk, _launch=mock.DEFAULT, _matmul=mock.DEFAULT):
            self(*args)

    def _compile(self, gm, example_inputs):
        def new_walk(plan, callee_of):
            return _SimulatedWalk(plan, callee_of, self, [schedule for _, _, schedule, *_ in graph.launches()])

        with mock.patch("flyback._compile.CompiledGraph", functools.partial(WalkedGraph, new_walk)):
            graph = compile_graph(gm, example_inputs, self._options)
        self.graphs.append(graph)
        return graph


def randn(*shapes, dtype=BF16):
    return templates.randn(*shapes, dtype=dtype, device="cpu")


def check(fn, *calls, words="wgmma", launches=None, exact=None, ulps=2, seeds=2, compiled_for=None, **settings):
    """As templates.check, on CPU tensors. `launches` counts those of each call. Gives the Simulated."""
    simulated = Simulated(fn, **settings)
    if compiled_for:
        simulated.compile_for(*compiled_for)
    for args, _ in itertools.product(calls, range(seeds)):
        before = len(simulated.schedules)
        assert_near(simulated(*args), in_float64(exact or fn, *args), ulps)
        left_out = [it for graph in simulated.graphs for it in (*graph.fallbacks(), *graph.library_calls())]
        assert not left_out, left_out
        found = simulated.schedules[before:]
        assert any(words in schedule for schedule in found), found
        assert launches in (None, len(found)), found
    return simulated


def _memory_of(tensor, is_written):
    """A kernel may also read from the start of the aligned vector in which a tensor starts, as fb::Unaligned does."""
    start, size = tensor.data_ptr(), span_of(tensor) * tensor.element_size()
    before = start % 16
    return [Buffer(start, size, is_written), *([Buffer(start - before, size + before, False)] if before else [])]


class _SimulatedWalk(Walk):
    def __init__(self, plan, callee_of, settings, schedules):
        super().__init__(plan, callee_of)
        self._settings, self._schedules = settings, iter(schedules)

    def _launch(self, launch):
        kernel, settings, schedule = self._plan.kernels[launch.kernel], self._settings, next(self._schedules)
        grid = self._sizes(launch.grid)
        if kernel.triton or kernel.is_users or kernel.is_cooperative:
            raise CannotWalk(f"{kernel.name} is not an ordinary launch of generated CUDA")
        if 0 in grid:
            return
        ptx = ptx_simulator.compile_to_ptx(kernel.source, settings.headers)
        is_persistent = "wgmma" in schedule and "depth split" not in schedule and "%nctaid.x" in ptx.read_text()
        if is_persistent and settings.most_clusters:
            grid[0] = min(grid[0], settings.most_clusters * kernel.cluster[0])
        shape = Shape(
            tuple(grid), tuple(kernel.cluster), kernel.block_threads, kernel.shared_bytes, kernel.starts_early
        )
        fault_word = ctypes.c_int32()
        arguments, buffers = self._arguments(kernel, launch, fault_word)
        ptx_simulator.launch(ptx, kernel.name, shape, arguments, buffers, settings.seed)
        if fault_word.value:
            raise KernelFault(f"{kernel.name} reports an index out of range")
        settings.seed += 1
        settings.schedules.append(schedule)

    def _arguments(self, kernel, launch, fault_word):
        """The bytes of each that is passed, and the memory that they reach."""
        arguments, buffers, maps = [], [], iter(launch.maps)
        for number, (parameter, argument) in enumerate(zip(kernel.parameters, launch.arguments, strict=True)):
            name, value = f"parameter {number} of {kernel.name}", self._size(argument.value)
            if parameter.kind == "faults":
                buffers.append(Buffer(ctypes.addressof(fault_word), 4, True))
                arguments.append(struct.pack("<Q", ctypes.addressof(fault_word)))
            elif parameter.kind == "real":
                (real,) = struct.unpack("<d", struct.pack("<q", value))
                arguments.append(struct.pack("<f" if parameter.passed_bytes == 4 else "<d", real))
            elif argument.buffer < 0:
                check_guard(name, parameter, value)
                if parameter.passed_bytes:
                    arguments.append(value.to_bytes(parameter.passed_bytes, "little", signed=True))
            else:
                whole = self._buffers[argument.buffer]
                element_bytes = whole.element_size()
                address = whole.data_ptr() + value * element_bytes
                if parameter.multiple_of_16 and address % 16:
                    raise CannotWalk(f"{name} is not aligned to 16 bytes")
                if parameter.kind == "scalar":
                    arguments.append(ctypes.string_at(address, element_bytes))
                    continue
                buffers += _memory_of(whole, parameter.written)
                is_map = parameter.kind == "map"
                arguments.append(
                    self._map(next(maps), address, element_bytes) if is_map else struct.pack("<Q", address)
                )
        return arguments, buffers

    def _map(self, described, base, element_bytes):
        sizes, strides, box = self._sizes(described.sizes), self._sizes(described.byte_strides), described.box
        swizzle_span = 64 if box[-1] * element_bytes == 64 else 128  # as TemplateCall::map chooses
        return ptx_simulator.tensor_map(base, element_bytes, sizes, strides, box, swizzle_span)
