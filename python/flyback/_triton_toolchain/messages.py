"""What passes between the user's process, those that build, and the disk cache."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from flyback._core import DescriptorForm, Parameter, TritonBinary


class Setup(NamedTuple):
    """What the keys in the cache assume of the processes that build."""

    triton: str  # its identity
    helpers: str  # the text of flyback.triton.helpers


class Source(NamedTuple):
    """As TritonSource in C++."""

    name: str
    text: str
    formals: Sequence[tuple[str, Parameter, Sequence[int]]]  # a name, how it is passed, and the block of a Map
    warps: int = 4
    stages: int = 1
    asserts: bool = False


class Job(NamedTuple):
    source: Source
    capability: int

    def describe(self) -> str:
        """Equal for jobs that give the same binary."""
        formals = [(name, _fields_of(parameter), list(block)) for name, parameter, block in self.source.formals]
        return ascii([self.capability, formals, self.source._replace(formals=())])


def _fields_of(value: Any) -> dict[str, Any]:
    members = vars(type(value)).items()
    return {name: getattr(value, name) for name, member in members if isinstance(member, property) and member.fset}


def _restore(kind: type, fields: dict[str, Any]) -> Any:
    value = kind(fields["kind"], fields["dtype"]) if kind is Parameter else kind()
    for name, field in fields.items():
        setattr(value, name, field)
    return value


def _reduce(value: Any) -> tuple[Any, ...]:
    return _restore, (type(value), _fields_of(value))


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = dict.fromkeys((DescriptorForm, Parameter, TritonBinary), _reduce)
    pickler.dump(value)
    return file.getvalue()


def loads(stored: bytes) -> Any:
    """The cache is trusted as the user's own code is: it holds the machine code of kernels."""
    return pickle.loads(stored)
