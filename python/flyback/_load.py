"""Calls a bundle from Python. This translates between Python's nested arguments and the bundle's flat ones."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from flyback import _core
from flyback._core import InputError

Tree = dict[str, Any]
Reader = Callable[[Any, list[Any]], None]  # Puts an argument's leaves in their places among the flat inputs.
Builder = Callable[[list[Any]], Any]  # Makes a result of the flat outputs.


def load(path: str | os.PathLike[str], device: object = None, verify: bool = False) -> Model | _core.Kernel:
    """Load a model's bundle or a Triton kernel's. It holds native code, so trust it as you would a shared library.

    ``device`` is ``"cpu"``, ``"cuda"``, ``"cuda:1"`` or a ``torch.device``. By default the model starts on ``cuda:0``
    if it can run there, else on the CPU, and follows PyTorch tensors to any device that the bundle has code for.
    ``verify`` reads every weight, to check it against its checksum.

    A kernel takes PyTorch's CUDA tensors and Python's numbers, by position or by name, and runs on the tensors' GPU
    and its current stream. It makes its outputs unless it is given them all, and returns one, a tuple of them or None.
    """
    model = _core.load_bundle(os.fspath(path), None if device is None else str(device), bool(verify))
    if isinstance(model, _core.Kernel):
        return model
    try:
        signature = _Signature(json.loads(model.signature))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} does not say how Python calls it: {error!r}") from error
    return Model(model, signature)


class Instance:
    """Takes the exported model's arguments, with PyTorch tensors or NumPy arrays, and returns the same kind.

    It has its own copy of the buffers that the model changes, such as a key-value cache.
    """

    def __init__(self, model: _core.LoadedModel, signature: _Signature) -> None:
        self._signature = signature
        self._instance = _core.LoadedInstance(model, signature.integer_outputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._signature.build_result(self._instance.run(self._signature.flatten(args, kwargs)))

    @property
    def device(self) -> str:
        """Where the latest call ran, or where the model was loaded."""
        return self._instance.device

    def reset(self) -> None:
        """Put the buffers back as they were exported."""
        self._instance.reset()

    def seed(self, seed: int) -> None:
        """Start this instance's random numbers afresh, as ``torch.manual_seed`` does PyTorch's. The first seed is 0."""
        if not isinstance(seed, int) or not -(2**63) <= seed < 2**64:
            raise InputError(f"a seed must be an integer of at most 64 bits, not {seed!r}")
        self._instance.seed(seed % 2**64)


class Model(Instance):
    """A loaded bundle, which is also its own first instance."""

    def __init__(self, model: _core.LoadedModel, signature: _Signature) -> None:
        super().__init__(model, signature)
        self._model = model

    def instance(self) -> Instance:
        """Another callable that shares the weights, and starts with the buffers as they were exported."""
        return Instance(self._model, self._signature)


class _Signature:
    def __init__(self, description: dict[str, Any]) -> None:
        arguments = dict(description["arguments"])
        self._input_count = len(_integer_flags({"list": list(arguments.values())}))
        self.integer_outputs = _integer_flags(description["result"])
        self.build_result = _builder(description["result"])
        self._readers = {name: _reader(tree, name) for name, tree in arguments.items()}
        self._in_order = list(arguments)[: max(description["positional"], description["in_order"])]
        self._required = {name for name, tree in arguments.items() if any(_leaves(tree))}

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip(self._in_order, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or not self._required <= given.keys() <= self._readers.keys():
            raise InputError(self._describe_mistake(args, kwargs))
        inputs = [None] * self._input_count
        for name, value in given.items():
            self._readers[name](value, inputs)
        return inputs

    def _describe_mistake(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        by_position = self._in_order[: len(args)]
        if len(args) > len(by_position):
            mistake = f"got {len(args)} by position, where it takes at most {len(by_position)}"
        elif repeated := [name for name in by_position if name in kwargs]:
            mistake = f"got {_quoted(repeated)} twice"
        elif unknown := [name for name in kwargs if name not in self._readers]:
            mistake = f"got {_quoted(unknown)}"
        else:
            mistake = f"did not get {_quoted(sorted(self._required - {*by_position, *kwargs}))}"
        return f"the model takes the arguments {_quoted(list(self._readers))}, but {mistake}"


def _quoted(names: list[Any]) -> str:
    return ", ".join(map(repr, names)) or "(none)"


def _leaves(tree: Tree) -> Iterator[tuple[int, bool]]:
    """The index of each, and whether it is an integer."""
    ((kind, content),) = tree.items()
    if kind in ("tensor", "integer"):
        yield content, kind == "integer"
    elif kind != "constant":
        for child in content:
            yield from _leaves(child[1] if kind == "dict" else child)


def _integer_flags(tree: Tree) -> list[bool]:
    flags = dict(_leaves(tree))
    return [flags[index] for index in range(len(flags))]


def _builder(tree: Tree) -> Builder:
    ((kind, content),) = tree.items()
    if kind in ("tensor", "integer"):
        return lambda outputs: outputs[content]
    if kind == "constant":
        return lambda outputs: content
    if kind == "dict":
        fields = [(key, _builder(child)) for key, child in content]
        return lambda outputs: {key: build(outputs) for key, build in fields}
    sequence, builders = {"list": list, "tuple": tuple}[kind], [_builder(child) for child in content]
    return lambda outputs: sequence([build(outputs) for build in builders])


def _reader(tree: Tree, place: str) -> Reader:
    ((kind, content),) = tree.items()
    if kind == "constant":
        return _constant_reader(content, place)
    if kind == "dict":
        return _dict_reader(dict(content), place)
    if kind in ("list", "tuple"):
        return _sequence_reader(content, kind, place)

    def read(value: Any, inputs: list[Any]) -> None:
        inputs[content] = value

    return read


def _constant_reader(constant: Any, place: str) -> Reader:
    def read(value: Any, inputs: list[Any]) -> None:
        is_plain = value is None or isinstance(value, bool | int | float | str)
        if not is_plain or (value != constant and repr(value) != repr(constant)):  # NaN equals nothing.
            came = repr(value) if is_plain else f"of type {type(value).__name__}"
            raise InputError(f"argument {place} was exported as the constant {constant!r}, but is {came}")

    return read


def _sequence_reader(children: list[Tree], kind: str, place: str) -> Reader:
    readers = [_reader(child, f"{place}[{index}]") for index, child in enumerate(children)]

    def read(value: Any, inputs: list[Any]) -> None:
        is_sequence = isinstance(value, list | tuple)
        if not is_sequence or len(value) != len(readers):
            came = f"has {len(value)}" if is_sequence else f"is of type {type(value).__name__}"
            raise InputError(f"argument {place} must be a {kind} of {len(readers)} items, but {came}")
        for read_item, item in zip(readers, value, strict=True):
            read_item(item, inputs)

    return read


def _dict_reader(children: dict[Any, Tree], place: str) -> Reader:
    readers = {key: _reader(child, f"{place}[{key!r}]") for key, child in children.items()}
    required = {key for key, child in children.items() if any(_leaves(child))}

    def read(value: Any, inputs: list[Any]) -> None:
        is_mapping = isinstance(value, Mapping)
        fields = value if is_mapping else _attributes(value, readers)
        if not required <= fields.keys() <= readers.keys():
            came = f"has {_quoted(list(fields))}" if is_mapping or fields else f"is of type {type(value).__name__}"
            raise InputError(f"argument {place} must have the fields {_quoted(list(readers))}, but {came}")
        for key, item in fields.items():
            readers[key](item, inputs)

    return read


def _attributes(value: Any, expected: Iterable[Any]) -> dict[Any, Any]:
    """A dataclass or named tuple also gives any other field that it has set, so that none is ignored."""
    declared = getattr(value, "__dataclass_fields__", None) or getattr(value, "_fields", ())
    fields = {key: getattr(value, key) for key in declared if getattr(value, key, None) is not None}
    return fields | {key: getattr(value, key) for key in expected if isinstance(key, str) and hasattr(value, key)}
