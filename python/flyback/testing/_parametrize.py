"""The decorators that turn one test into many. They only record; a class's instantiation expands and checks them."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from flyback.testing._names import dtype_name, has_address, in_stable_order, is_op, join, value_name
from flyback.testing._op_info import OpInfo

Decorator = Callable[[Any], Any]
Adapter = Callable[[str, dict[str, Any]], Iterable[tuple[str, Mapping[str, Any]] | None] | None]
_Test = TypeVar("_Test")

# An attribute of the test function, so that `functools.wraps` carries it through other decorators.
PARAMETRIZERS = "_flyback_parametrizers"


@dataclasses.dataclass(frozen=True)
class Case:
    """One choice of a test's arguments."""

    name: str = ""
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    decorators: tuple[Decorator, ...] = ()
    ends_in_dtype: bool = False

    def crossed_with(self, other: "Case") -> "Case":
        if shared := sorted(self.arguments.keys() & other.arguments.keys()):
            raise ValueError(f"two decorators supply {shared[0]!r}")
        return Case(
            join(self.name, other.name),
            {**self.arguments, **other.arguments},
            self.decorators + other.decorators,
            self.ends_in_dtype or other.ends_in_dtype,
        )

    def test_name(self, generic_name: str, device: str | None) -> str:
        dtype = self.arguments.get("dtypes", self.arguments.get("dtype", ())) if self.ends_in_dtype else ()
        return join(generic_name, self.name, device or "", dtype_name(dtype))


class Parametrizer(abc.ABC):
    def __call__(self, test: _Test) -> _Test:
        if inspect.isclass(test):
            raise TypeError(f"{test.__qualname__}: @{type(self).__name__} decorates a test, not a class")
        setattr(test, PARAMETRIZERS, (self, *getattr(test, PARAMETRIZERS, ())))
        return test

    @abc.abstractmethod
    def cases(self, device: str | None) -> Iterator[Case]:
        """`device` is None for a class that is not instantiated per device."""


def cases_of(test: Any, device: str | None) -> list[Case]:
    """The cross product of a test's decorators, the topmost first."""
    product = [Case()]
    for parametrizer in getattr(test, PARAMETRIZERS, ()):
        factor = list(parametrizer.cases(device))
        product = [case.crossed_with(other) for case in product for other in factor]
    return product


def _kept(values: Any) -> Any:
    """An iterator is read now, since each device and each subclass needs the values again."""
    return list(values) if isinstance(values, Iterator) else values


def _listed(values: Any, what: str) -> list[Any]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{what} needs a list of values, not {values!r}")
    if listed := in_stable_order(values):
        return listed
    raise ValueError(f"{what} has an empty list of values")


@dataclasses.dataclass(eq=False)
class subtest:
    """One value of `parametrize`, with a name of its own or with decorators that apply to its tests alone."""

    arg_values: Any
    name: str | None = None
    decorators: Sequence[Decorator] | None = None


class parametrize(Parametrizer):
    """Make a test for each value: ``@parametrize("x", [1, 2])``, or ``@parametrize("x,y", [(1, 2), (3, 4)])``.

    Stacked decorators give their cross product. `name_fn` takes one test's values and returns its part of the name.
    """

    def __init__(self, arg_str: str, arg_values: Iterable[Any], name_fn: Callable[..., str] | None = None) -> None:
        self._names, self._values, self._name_fn = arg_str, _kept(arg_values), name_fn

    def cases(self, device: str | None) -> Iterator[Case]:
        what = f"@parametrize({self._names!r})"
        names = self._names.replace(",", " ").split() if isinstance(self._names, str) else []
        if not names or len(set(names)) < len(names):
            raise ValueError(f"{what} needs distinct names in one string, such as 'x,y'")
        for index, entry in enumerate(_listed(self._values, what)):
            sub = entry if isinstance(entry, subtest) else subtest(entry)
            values = [sub.arg_values] if len(names) == 1 else sub.arg_values
            values = in_stable_order(values) if isinstance(values, Iterable) else [values]
            if len(values) != len(names):
                raise ValueError(f"{what} needs {len(names)} values in each entry, but entry {index} has {len(values)}")
            arguments = dict(zip(names, values, strict=True))
            yield Case(self._name(index, sub.name, arguments), arguments, tuple(sub.decorators or ()))

    def _name(self, index: int, given: str | None, arguments: dict[str, Any]) -> str:
        if given is None and self._name_fn is not None:
            given = self._name_fn(*arguments.values())
        if given is not None and not has_address(str(given)):
            return join(str(given))
        return join(*(value_name(name, index, value) for name, value in arguments.items()))


def _check_dtypes(values: Iterable[Any], what: str) -> None:
    for value in values:
        if not isinstance(value, torch.dtype):
            raise TypeError(f"{what} takes dtypes, not {value!r}")


class dtypes(Parametrizer):
    """Make a test for each dtype, passed as `dtype`. Tuples of dtypes are passed as `dtypes`."""

    def __init__(self, *args: torch.dtype | Sequence[torch.dtype]) -> None:
        self._entries = args

    def cases(self, device: str | None) -> Iterator[Case]:
        # Sorted because `@dtypes(*a_set)` is common, and parallel workers must agree on the tests' order.
        for entry in sorted(_listed(self._entries, "@dtypes"), key=dtype_name):
            several = isinstance(entry, tuple | list)
            _check_dtypes(entry if several else [entry], "@dtypes")
            yield Case(arguments={"dtypes" if several else "dtype": entry}, ends_in_dtype=True)


class ops(Parametrizer):
    """Make a test, which takes `device`, `dtype` and `op`, for each dtype that each op supports on each device.

    The entries are `OpInfo`s, or those of PyTorch's database. `allowed_dtypes` leaves all other dtypes out.
    """

    def __init__(self, op_list: Iterable[Any], *, allowed_dtypes: Iterable[torch.dtype] | None = None) -> None:
        self._ops, self._allowed = _kept(op_list), _kept(allowed_dtypes)

    def cases(self, device: str | None) -> Iterator[Case]:
        if device is None:
            raise ValueError("@ops needs a device, so its class needs instantiate_device_type_tests")
        allowed = None if self._allowed is None else _listed(self._allowed, "allowed_dtypes")
        _check_dtypes(allowed or (), "allowed_dtypes")
        for op in _listed(self._ops, "@ops"):
            if not is_op(op):
                raise TypeError(f"@ops takes OpInfos, not {op!r}")
            # The decorators of PyTorch's entries are about PyTorch's own tests, and need its base classes.
            decorators = op.decorators if isinstance(op, OpInfo) else ()
            for dtype in sorted(op.supported_dtypes(device), key=dtype_name):
                if allowed is None or dtype in allowed:
                    yield Case(join(op.formatted_name), {"op": op, "dtype": dtype}, decorators, ends_in_dtype=True)


class reparametrize(Parametrizer):
    """Rewrite what another decorator makes.

    `adapter_fn(name, arguments)` gets that decorator's part of each test's name and its arguments as a dict. It yields
    any number of new ``(name, arguments)`` pairs; to drop the test, it yields or returns None.
    """

    def __init__(self, parametrizer: Parametrizer, adapter_fn: Adapter) -> None:
        self._parametrizer, self._adapter = parametrizer, adapter_fn

    def cases(self, device: str | None) -> Iterator[Case]:
        if not isinstance(self._parametrizer, Parametrizer):
            raise TypeError(f"@reparametrize takes one of flyback.testing's decorators, not {self._parametrizer!r}")
        for case in self._parametrizer.cases(device):
            for pair in self._adapter(case.name, dict(case.arguments)) or ():
                match pair:
                    case None:
                        pass
                    case (str() as name, _) if has_address(name):
                        raise ValueError(f"the adapter's name {name!r} holds an address, which differs in each process")
                    case (str() as name, Mapping() as arguments):
                        yield dataclasses.replace(case, name=join(name), arguments=dict(arguments))
                    case _:
                        raise TypeError(f"an adapter yields (name, arguments) or None, not {pair!r}")
