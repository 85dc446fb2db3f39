"""Tells Triton's compiler of a call's arguments, in whichever form it takes them."""

import inspect
from collections.abc import Mapping
from typing import Any

from flyback._core import Parameter, ParameterKind
from flyback._triton.descriptors import Descriptor, descriptor_type
from flyback._triton.dtypes import annotated_dtype, passed_dtype, type_name
from flyback._triton.installation import NotUnderstoodError, UnexportableError, module, version

# A parameter's position, then the positions within any tuples.
_Path = tuple[int, ...]
_CONSTANT = "constexpr"


class Signature:
    def __init__(self, function: Any, arguments: Mapping[str, Any], capability: int) -> None:
        self._function = function
        self._capability = capability
        self._constants: dict[_Path, Any] = {}
        self._ones: list[_Path] = []
        self._multiples_of_16: list[_Path] = []
        self.descriptors: list[Descriptor] = []

        self._names = [formal.name for formal in function.params]
        if missing := [name for name in self._names if name not in arguments]:
            raise UnexportableError(f"is given nothing for '{missing[0]}'")
        if unknown := [name for name in arguments if name not in self._names]:
            raise UnexportableError(f"has no parameter '{unknown[0]}'")
        self._types = {name: self._add(arguments[name], (position,), name) for position, name in enumerate(self._names)}

    def source(self) -> Any:
        """What ``triton.compile`` takes."""
        source_type = module("triton.compiler").ASTSource
        if _is_gluon(self._function):
            source_type = module("triton.experimental.gluon._runtime").GluonASTSource
        takes = list(inspect.signature(source_type).parameters)
        if takes[:4] == ["fn", "signature", "constexprs", "attrs"]:
            attributes = {path: [["tt.divisibility", 16]] for path in self._multiples_of_16}
            return source_type(self._function, self._types, self._constants, attributes)
        if takes[:4] != ["fn", "signature", "constants", "attrs"]:
            raise NotUnderstoodError(f"its {source_type.__name__} takes ({', '.join(takes)})")
        if tuples := [name for name, each in self._types.items() if isinstance(each, tuple)]:
            raise UnexportableError(f"is given a tuple for '{tuples[0]}', which needs a Triton newer than {version()}")
        return source_type(
            self._function,
            {name: each for name, each in self._types.items() if each != _CONSTANT},
            {self._names[position]: value for (position,), value in self._constants.items()},
            _attrs_descriptor([path[0] for path in self._multiples_of_16], [path[0] for path in self._ones]),
        )

    def _add(self, value: Any, path: _Path, name: str) -> Any:
        """Returns the argument's type."""
        formal = self._function.params[path[0]]
        if formal.is_constexpr:
            if _varies(value):
                raise UnexportableError(f"needs a constant for '{name}', which is a tl.constexpr")
            return self._add_constant(value, path, name)
        if isinstance(value, Descriptor):
            if _is_gluon(self._function):
                raise UnexportableError(f"takes the Gluon descriptor '{name}', whose layout flyback cannot export")
            self.descriptors.append(value)
            return descriptor_type(value, name, self._capability)
        if isinstance(value, tuple):
            types = [self._add(each, (*path, index), f"{name}[{index}]") for index, each in enumerate(value)]
            return type(value)(*types) if hasattr(value, "_fields") else tuple(types)
        if not isinstance(value, Parameter):
            return self._add_constant(value, path, name)
        if value.passed_bytes == 0:
            self._ones.append(path)
            return self._add_constant(1, path, name)
        if value.multiple_of_16:
            self._multiples_of_16.append(path)
        return _parameter_type(value, formal, name)

    def _add_constant(self, value: Any, path: _Path, name: str) -> str:
        if "im2col" in type(value).__name__.lower():
            raise UnexportableError(f"takes the im2col descriptor '{name}', which flyback cannot export")
        if any(hasattr(value, mark) for mark in ("data_ptr", "tma_desc_cpu_ptr", "block_shape")):
            raise UnexportableError(f"is given a {type(value).__name__} for '{name}', which cannot be a constant")
        self._constants[path] = value
        return _CONSTANT


def _is_gluon(function: Any) -> bool:
    return hasattr(function, "is_gluon") and function.is_gluon()


def _varies(value: Any) -> bool:
    return isinstance(value, Parameter) or (isinstance(value, tuple) and any(map(_varies, value)))


def _parameter_type(parameter: Parameter, formal: Any, name: str) -> str:
    if parameter.kind == ParameterKind.Pointer:
        if formal.annotation_type.startswith("*"):
            return str(formal.annotation_type)  # As under the JIT, it wins over the tensor's dtype.
        return ("*k" if formal.is_const else "*") + type_name(parameter.dtype, name)
    passed = passed_dtype(parameter)
    if (annotated := annotated_dtype(formal.annotation)) not in (None, passed):
        raise UnexportableError(f"annotates '{name}' as {annotated.name}, but would be passed {passed.name}")
    return type_name(passed, name)


def _attrs_descriptor(multiples_of_16: list[int], ones: list[int]) -> Any:
    if refactored := getattr(module("triton.backends.compiler"), "AttrsDescriptor", None):
        properties = {"tt.divisibility": multiples_of_16, "tt.equal_to": ones}
        descriptor = refactored.from_dict({"arg_properties": properties, "cls": refactored.__name__})
        # The class chooses the values, and the launch's guards test for these.
        for key, guarded in (("tt.divisibility", 16), ("tt.equal_to", 1)):
            if (value := descriptor.property_values[key]) != guarded:
                raise NotUnderstoodError(f"its {key} is {value}, where flyback guards for {guarded}")
        return descriptor
    first = module("triton.compiler.compiler").AttrsDescriptor
    return first(divisible_by_16=tuple(multiples_of_16), equal_to_1=tuple(ones))
