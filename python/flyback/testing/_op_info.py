"""Descriptions of an op and of its sample inputs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from flyback.testing._samples import describe, draw


class SampleInput:
    """The arguments of one call, ``op(sample.input, *sample.args, **sample.kwargs)``.

    Write ``SampleInput(x, args=(y,), kwargs={"dim": 0})``, or as the call itself reads, ``SampleInput(x, y, dim=0)``.
    """

    def __init__(
        self,
        input: Any,
        *call_args: Any,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        name: str = "",
        **call_kwargs: Any,
    ) -> None:
        if (args is not None or kwargs is not None) and (call_args or call_kwargs):
            raise TypeError("SampleInput takes either args= and kwargs=, or the op's own arguments, but not both")
        if not isinstance(args, tuple | list | None):
            raise TypeError(f"SampleInput's args must be a tuple, not {type(args).__name__}")
        self.input = input
        self.args = call_args if args is None else tuple(args)
        self.kwargs = call_kwargs if kwargs is None else dict(kwargs)
        self.name = name

    def __repr__(self) -> str:
        return f"SampleInput({describe(self)})"


class OpInfo:
    """An op, the dtypes that it supports and its samples, for `ops`. Calling it calls the op.

    op: by default, what `name` is in `torch`, as in "nn.functional.relu".
    dtypes, dtypesIfCUDA: what the op supports; the second, if given, replaces the first on CUDA.
    sample_inputs_func: takes ``(op_info, device, dtype, requires_grad, **kwargs)`` and yields `SampleInput`s.
    variant_test_name: tells apart entries that share a name.
    ref: a reference implementation, for tests to use.
    decorators: applied to each of this op's tests.
    """

    def __init__(
        self,
        name: str,
        *,
        op: Callable[..., Any] | None = None,
        dtypes: Iterable[torch.dtype],
        dtypesIfCUDA: Iterable[torch.dtype] | None = None,
        sample_inputs_func: Callable[..., Iterable[SampleInput]],
        variant_test_name: str = "",
        ref: Callable[..., Any] | None = None,
        decorators: Iterable[Callable[[Any], Any]] = (),
    ) -> None:
        self.name, self.variant_test_name = name, variant_test_name
        self.op = _in_torch(name) if op is None else op
        self.dtypes = frozenset(dtypes)
        self.dtypesIfCUDA = self.dtypes if dtypesIfCUDA is None else frozenset(dtypesIfCUDA)
        self.sample_inputs_func, self.ref, self.decorators = sample_inputs_func, ref, tuple(decorators)
        supported = self.dtypes | self.dtypesIfCUDA
        if not supported or not all(isinstance(dtype, torch.dtype) for dtype in supported):
            raise ValueError(f"OpInfo({name!r}) needs one or more dtypes, not {list(supported)}")

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.variant_test_name}" if self.variant_test_name else self.name

    @property
    def formatted_name(self) -> str:
        """As it appears in a test's name."""
        return self.full_name.replace(".", "_")

    def supported_dtypes(self, device_type: str | torch.device) -> frozenset[torch.dtype]:
        return self.dtypesIfCUDA if torch.device(device_type).type == "cuda" else self.dtypes

    def sample_inputs(
        self, device: str | torch.device, dtype: torch.dtype, requires_grad: bool = False, **kwargs: Any
    ) -> Iterator[SampleInput]:
        """The random generators are seeded before each sample, so its values do not depend on what else has run."""
        return draw(self, lambda: self.sample_inputs_func(self, device, dtype, requires_grad, **kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)

    def __repr__(self) -> str:
        return f"OpInfo({self.full_name!r})"


def _in_torch(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), torch)
    except AttributeError:
        raise ValueError(f"OpInfo({name!r}) needs op=, since there is no torch.{name}") from None
