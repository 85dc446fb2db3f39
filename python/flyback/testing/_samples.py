"""Seeds an op's samples, and tells a failing test which one it was on and how to run that one again."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import random
import reprlib
import sys
import traceback
import unittest
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

from flyback.testing._names import dtype_name
from flyback.testing._rerun import rerun_command

SAMPLE_VARIABLE = "FLYBACK_TEST_SAMPLE"


def seed_generators(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def describe(sample: Any) -> str:
    text = f"input={_summary(sample.input)}, args={_summary(sample.args)}, kwargs={_summary(sample.kwargs)}"
    return f"{text}, name={sample.name!r}" if sample.name else text


def _summary(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        shape = "nested" if value.is_nested else tuple(value.shape)
        facts = [f"shape={shape}", f"dtype={dtype_name(value.dtype)}", f"device={value.device}"]
        if value.layout != torch.strided:
            facts.append(f"layout={value.layout}")
        elif not value.is_nested and not value.is_contiguous():
            facts.append(f"strides={value.stride()}")
        return f"Tensor({', '.join(facts)})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_summary(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_summary, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_summary, value))})"
    return reprlib.repr(value)


@dataclasses.dataclass
class _Drawn:
    index: int
    description: str


@dataclasses.dataclass
class _Tracker:
    """What one running test has drawn."""

    test: Any
    test_name: str
    only_index: int | None
    has_asked: bool = False
    has_drawn: bool = False
    current: _Drawn | None = None
    # By type and id, so that no sample is kept alive.
    handed_out: dict[tuple[type, int], _Drawn] = dataclasses.field(default_factory=dict)

    def culprit(self, error: BaseException) -> _Drawn | None:
        if self.current is not None:
            return self.current
        # A test that lists its samples first has run the iterator out, but holds the one in use in a variable.
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            held = {(type(value), id(value)) for value in frame.f_locals.values()} & self.handed_out.keys()
            if len(held) == 1:
                return self.handed_out[held.pop()]
        return None

    @contextlib.contextmanager
    def explaining_failure(self) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except BaseException as error:  # pytest's failures are not Exceptions.
            if drawn := self.culprit(error):
                command = rerun_command(type(self.test), self.test_name, {SAMPLE_VARIABLE: str(drawn.index)})
                _add_note(error, f"\nCaused by {drawn.description}\nTo rerun this sample alone:\n    {command}")
            raise


_tracker: contextvars.ContextVar[_Tracker | None] = contextvars.ContextVar("tracker", default=None)
# One op's samples are often made from another's, which are then neither seeded, counted nor selected.
_is_drawing = contextvars.ContextVar("is_drawing", default=False)


def _add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif not isinstance(error, unittest.SkipTest):
        error.args = (f"{error}\n{note}",)


def draw(op: Any, make_samples: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Yield the samples, each made under its own seed. In a rerun, all but the chosen one are made and dropped."""
    if _is_drawing.get():
        yield from make_samples()
        return
    tracker = _tracker.get() or _Tracker(None, "", None)
    tracker.has_asked = True
    samples: Iterator[Any] | None = None
    sample: Any = None
    for index in itertools.count():
        tracker.current, last = None, sample
        seed_generators(zlib.crc32(f"{op.formatted_name} {index}".encode()))
        token = _is_drawing.set(True)
        try:
            samples = iter(make_samples()) if samples is None else samples
            sample = next(samples)
        except StopIteration:
            # A loop that has ended leaves its last sample in a variable, but a later failure is not that one's fault.
            if any(value is last for value in sys._getframe(1).f_locals.values()):
                tracker.handed_out.pop((type(last), id(last)), None)
            return
        finally:
            _is_drawing.reset(token)
        if not all(hasattr(sample, field) for field in ("input", "args", "kwargs", "name")):
            raise TypeError(f"sample {index} of {op.formatted_name} is a {type(sample).__name__}, not a SampleInput")
        if tracker.only_index in (None, index):
            drawn = _Drawn(index, f"the sample at index {index} of {op.formatted_name}: {describe(sample)}")
            tracker.current = tracker.handed_out[type(sample), id(sample)] = drawn
            tracker.has_drawn = True
            yield sample


@contextlib.contextmanager
def tracking_samples(test: Any, test_name: str, foreign_ops: Iterable[Any]) -> Iterator[None]:
    """Surrounds a test's body. `foreign_ops` do not call `draw` by themselves, so they are made to."""
    __tracebackhide__ = True
    tracker = _Tracker(test, test_name, _chosen_index())
    with contextlib.ExitStack() as stack:
        stack.callback(_tracker.reset, _tracker.set(tracker))
        for op in foreign_ops:
            stack.enter_context(mock.patch.object(op, "sample_inputs", _through_draw(op)))
        if isinstance(test, unittest.TestCase):
            stack.enter_context(mock.patch.object(test, "subTest", _explaining(test.subTest, tracker)))
        with tracker.explaining_failure():
            yield
    if tracker.only_index is not None and tracker.has_asked and not tracker.has_drawn:
        raise ValueError(f"{SAMPLE_VARIABLE} is {tracker.only_index}, but {test_name} has no sample at that index")


def _chosen_index() -> int | None:
    text = os.environ.get(SAMPLE_VARIABLE, "")
    if text and not text.isdecimal():
        raise ValueError(f"{SAMPLE_VARIABLE} must be a sample's index, not {text!r}")
    return int(text) if text else None


def _through_draw(op: Any) -> Callable[..., Iterator[Any]]:
    original = op.sample_inputs
    return lambda *args, **kwargs: draw(op, functools.partial(original, *args, **kwargs))


def _explaining(sub_test: Callable[..., Any], tracker: _Tracker) -> Callable[..., Any]:
    """`TestCase.subTest` reports a failure itself, which therefore never leaves the test."""

    @contextlib.contextmanager
    def explaining(*args: Any, **kwargs: Any) -> Iterator[None]:
        with sub_test(*args, **kwargs), tracker.explaining_failure():
            yield

    return explaining
