"""Decides what one of the database's samples says about flyback."""

import warnings

import database
import torch

from flyback._core import host_isa
from flyback.testing._assert_compiles import Comparison
from flyback.testing._contract import Mismatch, copied

ASPECTS = ["values", "strides", "aliasing", "plan"]  # in the order that they are checked


def _summary(error):
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:400]


def _how_far(error):
    return ASPECTS.index(error.aspect) if isinstance(error, Mismatch) else -1


def judge_sample(name, sample):
    """The outcome is "passed", "failed", or one of three for a sample that says nothing.

    "no graph": Dynamo runs it without tensor ops. "eager fails". "tracing fails": aot_eager does no better.
    """
    function = database.entries()[name].get_op()
    values = name not in database.UNINITIALISED
    try:
        args, kwargs = copied((sample.args, sample.kwargs))
        function(*args, **kwargs)
    except Exception as error:
        return {"outcome": "eager fails", "error": _summary(error)}

    torch.compiler.reset()
    ours = Comparison(function, values=values)
    try:
        counts = ours.run(*sample.args, **sample.kwargs)
    except Exception as error:
        our_error = error
    else:
        return {
            "outcome": "passed",
            "kernels": counts.kernel_launches,
            "library_calls": len(ours.report.library_calls),
            "fallbacks": sorted({(fallback.op, fallback.reason) for fallback in ours.report.fallbacks}),
        }

    graphs = []

    def counting_aot_eager(gm, example_inputs):
        graphs.append(gm)
        return torch._dynamo.lookup_backend("aot_eager")(gm, example_inputs)

    torch.compiler.reset()
    try:
        Comparison(function, values=values, backend=counting_aot_eager).run(*sample.args, **sample.kwargs)
    except Exception as error:
        # Wrong strides under aot_eager do not excuse wrong values under flyback.
        if _how_far(error) <= max(_how_far(our_error), 0):
            return {"outcome": "tracing fails", "error": _summary(our_error), "aot_eager": _summary(error)}
    if not graphs and _how_far(our_error) == ASPECTS.index("plan"):
        return {"outcome": "no graph"}
    return {"outcome": "failed", "error": _summary(our_error)}


def judge(job):
    """A job is an entry's name, a dtype, a device, a seed and perhaps the word "--extremes"."""
    name, dtype, device, seed, *extremes = job.split()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = [
            {"sample": str(sample), **judge_sample(name, sample)}
            for sample in database.samples(name, dtype, device, int(seed), bool(extremes))
        ]
    failures = [f"{sample['sample']}\n  {sample['error']}" for sample in samples if sample["outcome"] == "failed"]
    if device == "cuda":
        torch.cuda.synchronize()  # raises, and so ends the worker, if the context is damaged
    has_passed = any(sample["outcome"] == "passed" for sample in samples)
    return {
        "verdict": "failed" if failures else "passed" if has_passed else "not applicable",
        "detail": "\n".join(failures),
        "torch": database.TORCH_VERSION,
        "machine": torch.cuda.get_device_name() if device == "cuda" else f"{host_isa().upper()} CPU",
        "samples": samples,
    }
