"""Writes a case as Python: a function to try it, and a script to keep."""

import ast
import base64
import sys
import textwrap
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from flyback import _torch
from flyback._core import InputError
from flyback.testing._minimize_case import Case

_MOST_LISTED_VALUES = 256

_UNPACK = """def unpack(text, dtype, device):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).to(device)"""


def function_of(case: Case) -> Callable[..., Any]:
    """Made from the text that the script will hold, so that both fail alike."""
    script = _Script()
    script.add_function("fn", case.graph, case.root)
    scope: dict[str, Any] = {}
    exec(script.text(), scope)
    return scope["fn"]


def backend_source(backend: str | _torch.Compiler) -> tuple[str | None, str]:
    """The import that a script needs to find the backend, and the expression for it."""
    if isinstance(backend, str):
        module = getattr(_torch.backend_named(backend), "__module__", "torch")  # whose import registers the name
        if module != "__main__":
            return None if module.split(".")[0] in ("torch", "flyback") else f"import {module}", repr(backend)
    elif line := _import_of(backend, "backend"):
        return line, "backend"
    raise InputError(f"a script could not import the backend {backend!r}: define it at the top level of a module")


def script_of(case: Case, comment: str, backend: str | _torch.Compiler, options: dict[str, Any]) -> str:
    script = _Script()
    script.add_function("fn", case.graph, case.root)
    calls = [script.add_call(call) for call in case.calls]
    lines = [*script.memory_lines, "calls = [", *calls, "]"]
    options = {"dynamic": case.dynamic, "grad": case.grad, **options}
    keywords = "".join(f", {name}={value!r}" for name, value in options.items() if value)
    if backend == "flyback":
        script.imports.add("from flyback.testing import assert_compiles")
        lines.append(f"assert_compiles(fn, *calls[0], then=calls[1:], fallbacks=None{keywords})")
    else:
        line, expression = backend_source(backend)
        script.imports |= {"from flyback.testing._assert_compiles import Comparison", *([line] if line else [])}
        lines += [f"comparison = Comparison(fn, backend={expression}{keywords})", "for call in calls:"]
        lines.append("    comparison.run(*call)")
    script.blocks.append("\n".join([*lines, 'print("The compiled function agrees with eager.")']))
    return textwrap.indent(comment, "# ", lambda line: True) + "\n\n" + script.text()


def _import_of(value: Any, name: str) -> str | None:
    if isinstance(value, ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    if isinstance(value, float):
        return "from math import inf, nan"
    module, attribute = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    if module == "__main__" or getattr(sys.modules.get(module), attribute, None) is not value:
        return None
    module = "operator" if module == "_operator" else module
    return f"from {module} import {attribute}" + ("" if attribute == name else f" as {name}")


def _only_frees(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and ast.unparse(statement.value) == "None"


def _with_blocks(statements: list[ast.stmt]) -> list[ast.stmt]:
    """A graph enters and leaves a mode such as autocast by two calls, which Dynamo cannot trace again."""
    blocks: list[list[ast.stmt]] = [[]]
    for statement in statements:
        match statement:
            case ast.Assign(value=ast.Call(func=ast.Attribute(attr=name), args=args)) if name in _torch.MODE_ENTRIES:
                block = ast.With([ast.withitem(ast.Call(ast.Name(_torch.MODE_ENTRIES[name]), args, []))], [], lineno=0)
                blocks[-1].append(block)
                blocks.append(block.body)
            case ast.Assign(value=ast.Call(func=ast.Attribute(attr=name))) if name in _torch.MODE_EXITS:
                if not (body := blocks.pop()):
                    body.append(ast.Pass())
            case _:
                blocks[-1].append(statement)
    return blocks[0]


class _Script:
    def __init__(self) -> None:
        self.imports = {"import torch"}
        self.blocks: list[str] = []
        self.memory_lines: list[str] = []
        self._memory_names: dict[int, tuple[str, torch.dtype]] = {}

    def text(self) -> str:
        imports = sorted(self.imports, key=lambda line: (line.startswith("from"), line))
        return "\n\n\n".join(["\n".join(imports), *self.blocks]) + "\n"

    def add_function(self, name: str, graph: Graph, root: GraphModule) -> None:
        code = graph.python_code(root_module="self")
        function = next(node for node in ast.parse(code.src).body if isinstance(node, ast.FunctionDef))
        function.name, function.returns, function.args.args = name, None, function.args.args[1:]
        for argument in function.args.args:
            argument.annotation = None
        function.body = [statement for statement in function.body if not _only_frees(statement)]
        for statement in function.body:
            match statement:
                case ast.Assign(value=ast.Attribute(value=ast.Name(id="self"), attr=attribute)):
                    subgraph = getattr(root, attribute)
                    if not isinstance(subgraph, GraphModule):
                        raise InputError(f"a script cannot hold {attribute}, a {type(subgraph).__name__}")
                    self.add_function(f"{name}_{attribute}", subgraph.graph, subgraph)
                    statement.value = ast.Name(f"{name}_{attribute}")
        function.body = _with_blocks(function.body)
        for used in {node.id for node in ast.walk(function) if isinstance(node, ast.Name)} & code.globals.keys():
            line = _import_of(code.globals[used], used)
            if line is None:
                raise InputError(f"a script could not import {code.globals[used]!r}, which the graph calls")
            self.imports.add(line)
        self.blocks.append(ast.unparse(function))

    def add_call(self, arguments: list[Any]) -> str:
        return "\n".join(["    (", *(f"        {self._value(argument)}," for argument in arguments), "    ),"])

    def _value(self, value: Any) -> str:
        check_writable(value)
        if isinstance(value, (tuple, list)):
            return f"({''.join(f'{self._value(item)}, ' for item in value)})"
        if not isinstance(value, torch.Tensor):
            return f"float('{value}')" if isinstance(value, float) else repr(value)
        text = f"{self._memory(value)}.as_strided({tuple(value.shape)}, {value.stride()}, {value.storage_offset()})"
        return text + (".requires_grad_()" if value.requires_grad else "")

    def _memory(self, tensor: torch.Tensor) -> str:
        """The whole storage, so that the tensor keeps its offset and shares memory with those that it did."""
        key = _torch.storage_key(tensor)
        if key not in self._memory_names:
            name = f"memory_{len(self._memory_names)}"
            self._memory_names[key] = name, tensor.dtype
            self.memory_lines.append(f"{name} = {self._elements(tensor.new_empty(0).set_(tensor.untyped_storage()))}")
        name, dtype = self._memory_names[key]
        return name if dtype == tensor.dtype else f"{name}.view({tensor.dtype})"

    def _elements(self, memory: torch.Tensor) -> str:
        device = repr(memory.device.type)
        if memory.numel() <= (0 if memory.is_complex() else _MOST_LISTED_VALUES):
            values = repr(memory.tolist())
            if "inf" in values or "nan" in values:
                self.imports.add("from math import inf, nan")
            values = textwrap.fill(values, 100, subsequent_indent="    ")
            return f"torch.tensor({values}, dtype={memory.dtype}, device={device})"
        if _UNPACK not in self.blocks:
            self.imports |= {"import base64", "import zlib"}
            self.blocks.append(_UNPACK)
        raw = bytearray(memory.nbytes)
        torch.frombuffer(raw, dtype=torch.uint8).copy_(memory.view(torch.uint8))
        return f"unpack({base64.b64encode(zlib.compress(raw)).decode()!r}, {memory.dtype}, {device})"


def check_writable(value: Any) -> None:
    if isinstance(value, (tuple, list)):
        for item in value:
            check_writable(item)
    elif isinstance(value, torch.Tensor):
        if (
            type(value) is not torch.Tensor
            or value.layout is not torch.strided
            or not _torch.memory_holds_values(value)
        ):
            raise InputError("a script cannot hold a sparse tensor, a conjugated view or a tensor subclass")
    elif not isinstance(value, (int, float, type(None))):
        raise InputError(f"a script cannot hold an input that is a {type(value).__name__}")
