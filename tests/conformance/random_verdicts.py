"""Runs a random program compiled and in eager, and says whose fault any difference is."""

import functools
import traceback
from unittest import mock

import torch
from random_programs import random_program

import flyback
from flyback.testing._contract import aliasing, assert_no_stray_writes, significant_strides


def assert_same_values(got, expected):
    # The sign of a zero is left out: which of 0.0 and -0.0 a maximum or a sort picks is not defined.
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def assert_same(measure, got, expected):
    assert measure(got) == measure(expected), f"{measure(got)}, but eager has {measure(expected)}"


def strides(tensors):
    return [significant_strides(tensor) for tensor in tensors]


class Watched:
    """A backend that counts the calls of what it compiled, since Dynamo may run a function in eager and not say so."""

    def __init__(self, name, **settings):
        self.backend, self.calls = functools.partial(torch._dynamo.lookup_backend(name), **settings), 0

    def __call__(self, gm, example_inputs):
        compiled = self.backend(gm, example_inputs)

        def counted(*args):
            self.calls += 1
            return compiled(*args)

        return counted


def differences_in_call(program, call, device, compiled, backend):
    eager_inputs, inputs = program.inputs(call, device), program.inputs(call, device)
    calls_before = backend.calls
    expected, got = eager_inputs + program.function()(*eager_inputs), inputs + compiled(*inputs)
    if backend.calls == calls_before:
        yield "plan", "nothing that the backend compiled was run"
    checks = {
        "values": lambda: assert_same_values(got, expected),
        "strides": lambda: assert_same(strides, got, expected),
        "aliasing": lambda: assert_same(aliasing, got, expected),
        "stray writes": lambda: assert_no_stray_writes(inputs, eager_inputs),
    }
    for name, check in checks.items():
        try:
            check()
        except AssertionError as error:
            yield name, str(error)


def differences(program, device, backend_name, **settings):
    """What is unlike eager, as messages by call and kind."""
    torch.compiler.reset()
    backend, found = Watched(backend_name, **settings), {}
    compiled = torch.compile(program.function(), backend=backend, fullgraph=True, dynamic=program.dynamic)
    for index, call in enumerate(program.calls):
        try:
            for kind, message in differences_in_call(program, call, device, compiled, backend):
                found[f"call {index}, {kind}"] = message
        except Exception as error:
            found[f"call {index}, {type(error).__name__}"] = "".join(traceback.format_exception_only(error))[:2000]
    return found


# After each compile Dynamo flushes the processor's caches to time its guards, which is a tenth of a program's cost.
@mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *args: 0.0, create=True)
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def judge(seed, device, backend="flyback", **settings):
    """The verdict is "passed", "failed", or "excused" if aot_eager differs from eager in the same ways."""
    program, before = random_program(seed), flyback.stats()["kernel_launches"]
    found = differences(program, device, backend, **settings)
    result = {"verdict": "passed", "launches": flyback.stats()["kernel_launches"] - before}
    if not found:
        return result
    shared = differences(program, device, "aot_eager") if is_usable(device) else {}
    ours = {key: message for key, message in found.items() if key not in shared}
    detail = "\n".join(f"{key}: {message}" for key, message in (ours or found).items())
    return result | {"verdict": "failed" if ours else "excused", "detail": detail}


def is_usable(device):
    """A faulty kernel leaves a GPU failing every later call, which must not count as aot_eager's fault."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True
