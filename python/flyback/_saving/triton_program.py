"""A Triton kernel with a main() that launches it through Triton's JIT."""

from flyback import _triton
from flyback._saving.samples import Address, FaultWord, Formal, Sample, Scalar, Tensor, TritonCall, Value
from flyback._saving.text import bracketed

_INTERPRETED = """\
    if device == "cpu":
        print("ran once under the interpreter, so there is no time")
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        microseconds = 1e3 * {milliseconds}
{moved}
    print(f"time: {{microseconds:.2f}} us, {{moved / microseconds / 1e3:.1f}} GB/s")


if __name__ == "__main__":
    main()
"""

_IMPORTS = {
    "stable": "from triton.tools.tensor_descriptor import TensorDescriptor",
    "experimental": "from triton.tools.experimental_descriptor import create_2d_tma_descriptor",
}


def suffix(sample: Sample) -> str:
    return ".py"


def command(sample: Sample, stem: str) -> str:
    return f"python {stem}.py"


def headers(sample: Sample) -> dict[str, str]:
    return {}


def program(sample: Sample) -> str:
    assert sample.triton is not None
    return _Writer(sample, sample.triton).write()


class _Writer:
    def __init__(self, sample: Sample, call: TritonCall) -> None:
        self._sample = sample
        self._call = call
        self._api = "experimental" if "_experimental_descriptor" in sample.code else "stable"
        self._names: dict[int, str] = {}  # a tensor is named after the first formal that points into it
        for formal in call.formals:
            if isinstance(value := sample.arguments[formal.argument], Address):
                self._names.setdefault(value.tensor, formal.name)
        self._tensors = {name: sample.tensors[number] for number, name in self._names.items()}

    def write(self) -> str:
        name = self._sample.name
        faults = [each.name for each in self._call.formals if isinstance(self._value(each), FaultWord)]
        written = [each for each, tensor in self._tensors.items() if tensor.is_written]
        updated = [each for each in written if not self._tensors[each].is_fresh]

        lines = ["def main():", '    device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"']
        if "tl.dot(" in self._sample.code and any(each.type.in_torch == "bfloat16" for each in self._tensors.values()):
            lines += ['    if device == "cpu":', '        raise SystemExit("the interpreter cannot multiply bfloat16")']
        lines.append("    torch.manual_seed(0)")
        lines += [f"    {each} = {_creation(tensor)}" for each, tensor in self._tensors.items()]
        lines += [f"    {each} = torch.zeros(1, dtype=torch.int32, device=device)" for each in faults]
        lines += [self._descriptor(formal) for formal in self._call.formals if formal.block]
        if self._call.asserts:
            lines.append(_checks(name))
        lines += ["", "    def launch():", self._launch(), ""]
        milliseconds = "do_bench_cudagraph(launch)"
        if updated:
            lines.append(bracketed("updated = [", updated, "]", "    "))
            lines += [
                "    originals = [tensor.clone() for tensor in updated]",
                "",
                "    def restore():",
                "        for tensor, original in zip(updated, originals):",
                "            tensor.copy_(original)",
                "",
            ]
            milliseconds = "(do_bench_cudagraph(lambda: (restore(), launch())) - do_bench_cudagraph(restore))"
        lines.append("    launch()")
        for each in faults:
            lines += [f"    if {each}.item():", f'        raise SystemExit("{name}: a sample index is out of range")']
        lines.append(bracketed("results = [", written, "]", "    "))
        lines.append("    mean = torch.cat([result.flatten().double() for result in results]).mean()")
        lines.append('    print(f"mean of the results: {mean:.6g}")')
        moved = bracketed("moved = sum(tensor.nbytes for tensor in [", list(self._tensors), "])", "    ")
        ending = _INTERPRETED.format(milliseconds=milliseconds, moved=moved)
        return f"{self._module()}\n\n\n" + "\n".join([*lines, ending])

    def _module(self) -> str:
        """The kernel's text, with what main() needs among its imports."""
        lines = self._sample.code.strip().split("\n")
        of_triton = [row for row, line in enumerate(lines) if line.startswith(("import triton", "from triton"))]
        added = ["from triton.testing import do_bench_cudagraph"]
        if any(formal.block for formal in self._call.formals):
            added.append(_IMPORTS[self._api])
        first, end = of_triton[0], of_triton[-1] + 1
        return "\n".join([*lines[:first], "import os", "", "import torch", *lines[first:end], *added, *lines[end:]])

    def _value(self, formal: Formal) -> Value:
        return self._sample.arguments[formal.argument]

    def _pointer(self, address: Address) -> str:
        name = self._names[address.tensor]
        return f"{name}.view(-1)[{address.offset}:]" if address.offset else name

    def _descriptor(self, formal: Formal) -> str:
        address = self._value(formal)
        assert isinstance(address, Address)
        base = self._pointer(address)
        if self._api == "stable":
            parts = [base, *(str(list(each)) for each in (address.sizes, address.strides, formal.block))]
            return bracketed(f"{formal.name}_descriptor = TensorDescriptor(", parts, ")", "    ")
        # This API has no strides, so the rows lie closer together than in the model where they are padded.
        (rows, columns), element_bytes = address.sizes, self._sample.tensors[address.tensor].type.bytes
        if columns * element_bytes % 16:
            rows, columns = max(rows - 1, 1), address.strides[0]
        parts = [f"{base}.data_ptr()", *map(str, (rows, columns, *formal.block, element_bytes))]
        return bracketed(f"{formal.name}_descriptor = create_2d_tma_descriptor(", parts, ")", "    ")

    def _argument(self, formal: Formal) -> str:
        value = self._value(formal)
        if isinstance(value, Address):
            return f"{formal.name}_descriptor" if formal.block else self._pointer(value)
        if isinstance(value, FaultWord):
            return formal.name
        if isinstance(value, Scalar) and value.type.in_torch in ("float16", "bfloat16"):  # passed as its bits
            return f"torch.tensor({value.value}, dtype=torch.{value.type.in_torch}).view(torch.int16).item()"
        return str(value.value if isinstance(value, Scalar) else value)

    def _launch(self) -> str:
        grid = list(self._sample.grid)
        while len(grid) > 1 and grid[-1] == 1:
            grid.pop()
        arguments = [self._argument(formal) for formal in self._call.formals]
        arguments += [f"num_warps={self._call.warps}", f"num_stages={self._call.stages}", "enable_fp_fusion=False"]
        if self._call.asserts:
            arguments.append("**checks")
        return bracketed(f"{self._sample.name}[{tuple(grid)}](", arguments, ")", "        ")


def _checks(kernel: str) -> str:
    """Outside of its debug mode, Triton drops tl.device_assert."""
    if _triton.version().startswith("3.1."):
        return f"    {kernel}.debug, checks = True, {{}}  # keeps tl.device_assert"
    return '    checks = {} if device == "cpu" else dict(debug=True, sanitize_overflow=False)  # keeps tl.device_assert'


def _creation(tensor: Tensor) -> str:
    rest = f"{', '.join(map(str, tensor.shape))}, dtype=torch.{tensor.type.in_torch}, device=device"
    if tensor.is_written and tensor.is_fresh:
        return f"torch.zeros({rest})"
    if tensor.type.in_torch == "bool":
        return f"torch.empty({rest}).bernoulli_()"
    if tensor.type.is_float:
        return f"torch.empty({rest}).uniform_(0.125, 1)"
    return f"torch.ones({rest})  # valid as indices and as divisors"
