"""Makes random PyTorch programs whose values are small integers, NaN or infinite, so that a correct run is exact."""

import contextlib
import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

FLOATS = ["torch.float32"] * 4 + ["torch.float64", "torch.bfloat16", "torch.float16"]
DTYPES = [*FLOATS, "torch.int64", "torch.int32", "torch.int16", "torch.uint8", "torch.bool"]
LARGEST_VALUE = 255  # bfloat16 holds every integer up to this
LARGEST_PARTIAL_SUM = 2**24
MOST_ELEMENTS = 1 << 22
SCOPE = {"torch": torch, "F": F}


def tensor(seed, sizes, order, step, offset, dtype, non_finite, device):
    """Has its dims in memory in the given order, with `step` between neighbours, and starts at `offset`."""
    generator = torch.Generator().manual_seed(seed)
    low, high = {torch.bool: (0, 2), torch.uint8: (0, 9)}.get(dtype, (-4, 5))
    length = offset + step * math.prod(sizes) + 3
    storage = torch.randint(low, high, (length,), generator=generator, dtype=torch.int8).to(dtype)
    if non_finite and dtype.is_floating_point:
        # About one in a row, so that some results of a reduction meet one and others do not.
        places = torch.randint(length, (2 + math.isqrt(length) // 2,), generator=generator).unique()
        storage[places] = torch.tensor(non_finite, dtype=dtype)[places % len(non_finite)]
    strides = [0] * len(sizes)
    for dim in reversed(order):
        strides[dim], step = step, step * max(sizes[dim], 1)
    return storage.to(device).as_strided(sizes, strides, offset)


@dataclass
class Program:
    seed: int
    source: str
    calls: list  # for each call, the arguments of `tensor` for each input
    dynamic: bool | None  # as torch.compile takes it: with None, a size turns dynamic once it has changed

    def function(self):
        scope = dict(SCOPE)
        exec(self.source, scope)
        return scope["program"]

    def inputs(self, call, device):
        return [tensor(*spec, device) for spec in call]

    def __str__(self):
        calls = "\n".join(f"call: {call}" for call in self.calls)
        return f"seed {self.seed}, dynamic={self.dynamic}\n{self.source}\n{calls}"


class Unsuitable(Exception):
    pass


class OnlyDefinedResults(TorchDispatchMode):
    """Refuses NaN and infinity in a cast to an integer, which is undefined, and in a matrix library's hands."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if name in ("_to_copy", "copy_") and not (result.is_floating_point() or result.dtype == torch.bool):
            operands = args[-1:] if name == "_to_copy" else args[1:2]
        else:
            operands = args if name in ("mm", "bmm", "addmm", "mv", "addmv", "dot") else ()
        if not all(operand.isfinite().all() for operand in operands if isinstance(operand, torch.Tensor)):
            raise Unsuitable
        return result


class Writer:
    """Adds one line at a time, and keeps it if it runs in eager, with small values, for every call."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        (self.dynamic,) = self.random.choices([False, True, None], [82, 13, 5])
        nan, inf = math.nan, math.inf
        self.non_finite = (
            self.pick((nan, inf, -inf), (nan, inf, -inf), (inf, -inf), (nan,)) if self.chance(0.35) else ()
        )
        self.lines, self.names, self.unused = [], [], []
        self.calls = self.choose_inputs()
        self.inputs = [f"x{i}" for i in range(len(self.calls[0]))]
        self.names += self.inputs
        self.replay()

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def choose_sizes(self):
        pick, kind = self.pick, self.random.random()
        if kind < 0.06:
            return list(pick((2, 140001), (3, 131072), (4100, 257), (1024, 512), (40, 60, 64), (300007,)))
        if kind < 0.26:
            return [pick(16, 33, 64, 96, 130), pick(8, 48, 67, 256, 1030)]
        sizes = [pick(1, 2, 3, 4, 4, 5, 6, 6, 8, 12, 17, 32) for _ in range(pick(1, 2, 2, 3, 3, 4))]
        if self.chance(0.08):
            sizes[self.random.randrange(len(sizes))] = 0
        return sizes

    def sizes_of_each_call(self):
        sizes = self.choose_sizes()
        if self.dynamic is False:
            return [sizes, sizes] if self.chance(0.3) else [sizes]  # the second at other addresses

        def changed(moving):
            change = {size: self.pick(size + 1, size + 16, max(size // 2, 2)) for size in moving if size > 1}
            return [change.get(size, size) for size in sizes]

        if self.dynamic:
            variants = [sizes, changed(sizes)]
        else:  # The second call makes a size dynamic, and the third uses that graph.
            moving = [max(sizes), self.pick(*sizes)]
            variants = [sizes, changed(moving), changed(moving)]
        if self.chance(0.3):
            shrunk, least = self.pick(*sizes), self.pick(0, 1)
            variants.append([least if size == shrunk else size for size in sizes])
        return variants

    def choose_inputs(self):
        pick, variants = self.pick, self.sizes_of_each_call()
        sizes = variants[0]
        calls, usual = [[] for _ in variants], pick(*(FLOATS if self.non_finite else DTYPES))
        for index in range(pick(1, 2, 2, 3)):
            dims = [dim if index == 0 or self.chance(0.85) else None for dim in range(len(sizes))]
            dims = dims[pick(0, 0, 0, 1) if index else 0 :]
            order = self.random.sample(range(len(dims)), len(dims)) if self.chance(0.25) else list(range(len(dims)))
            step, dtype = pick(*[1] * 9, 2), eval(usual if index == 0 or self.chance(0.6) else pick(*DTYPES), SCOPE)
            for call, variant in zip(calls, variants, strict=True):
                shape = [1 if dim is None else variant[dim] for dim in dims]
                offset = pick(0, 0, 0, 1, 3, 16)
                call.append((self.random.randrange(1000), shape, order, step, offset, dtype, self.non_finite))
        return calls

    def replay(self):
        self.scopes = []
        for call in self.calls:
            scope = SCOPE | {name: tensor(*spec, "cpu") for name, spec in zip(self.inputs, call, strict=True)}
            exec("\n".join(self.lines), scope)
            self.scopes.append(scope)

    def value(self, name):
        return self.scopes[0][name]

    def operand(self):
        if self.unused and self.chance(0.6):
            return self.unused[-1]
        return self.pick(*self.names)

    def dim(self, x):
        if self.value(x).dim() == 0:
            raise Unsuitable
        return self.random.randrange(self.value(x).dim())

    def like(self, x):
        """An expression that broadcasts to the shape of `x`."""
        shape = self.value(x).shape
        fits = lambda other: len(other) <= len(shape) and all(a in (1, b) for a, b in zip(other[::-1], shape[::-1]))  # noqa: B905
        choices = [name for name in self.names if fits(self.value(name).shape)]
        alike = [name for name in self.names if name != x and self.value(name).numel() == shape.numel()]
        if alike and self.chance(0.2):
            return f"{self.pick(*alike)}.reshape({x}.shape)"
        if shape and self.chance(0.15):
            return f"{x}.flip({self.dim(x)})"
        return self.pick(*choices)

    def full(self, x):
        return self.converted(self.like(x), self.value(x).dtype, x)

    def converted(self, expression, dtype, x):
        """To `dtype` and the shape of `x`. A step that changes nothing is mostly left out, as tracing it takes time."""
        name, anyway = expression.split(".")[0], self.chance(0.1)
        cast = f".to({dtype})" if anyway or self.value(name).dtype != dtype else ""
        broadcasts = name == expression and any(scope[name].shape != scope[x].shape for scope in self.scopes)
        return expression + cast + (f".expand({x}.shape)" if anyway or broadcasts else "")

    def positions(self, x, dim, distinct=False):
        size = f"{x}.shape[{dim}]"
        count = f"({size} + 1) // 2" if distinct else self.pick("1", "3", size)
        steps = f"torch.arange({count}, device={x}.device)"
        if distinct:
            return self.pick(f"({steps} * 2)", f"({size} - 1 - {steps})")
        return f"(({steps} * {self.pick(1, 3, 7)} + 2) % {size})"

    def loaded_positions(self, x, dim):
        return f"({self.converted(self.like(x), torch.int64, x)} % {x}.shape[{dim}])"

    def subscript(self, x):
        parts = [":", ":", ":", "1:", ":-1", "::2", "1::3", ":1", "2:5", "0", "-1", "-2:"]
        return ", ".join(self.pick(*parts) for _ in range(self.dim(x) + 1))

    def pointwise(self, x):
        y, z, pick = self.like(x), self.like(x), self.pick
        if self.non_finite and self.chance(0.3):
            return pick(
                f"{x}.nan_to_num(1, 2, -3)", f"{x}.isnan() | {y}.isinf()", f"torch.where({x}.isfinite(), {x}, {y})",
                f"{x}.clamp(-2, 3)", f"torch.fmin({x}, {y})", f"torch.minimum({x}, {y})", f"{x} * 0", f"{x} - {x}",
                f"~({x} <= {y})", f"{x} != {x}", f"{x}.bool()", f"{x}.sign()", f"{x}.clamp({y}, {z})",
            )  # fmt: skip
        return pick(
            f"{x} + {y}", f"{y} - {x}", f"{x} * {y}", f"torch.maximum({x}, {y})", f"{x} * 2 + 1", f"-{x}",
            f"{x}.abs()", f"{x}.relu()", f"torch.where({y} > 0, {x}, {z})", f"({x} < {y}).to({x}.dtype)",
            f"{x}.to({pick(*DTYPES)})", f"{x}.masked_fill({y} == 1, 3)", f"{x}.clone()",
            f"({x} * {y} + {z}).remainder(5) * {x}.remainder(3) - {y}.remainder(7)",
            f"(({x} > 0) ^ ({y} < 2)).to(torch.uint8).to({x}.dtype)", f"{x} > {y}", f"{x}.abs().to(torch.uint8)",
            f"{x}.int() // ({y}.int().abs() + 1)", f"({x}.int() * 37).to(torch.int8).int()",
        )  # fmt: skip

    def view(self, x):
        rank, d, e = self.value(x).dim(), self.dim(x), self.dim(x)
        factor = self.pick(*[n for n in (1, 2, 3, 4, 8) if self.value(x).shape[d] % n == 0][-3:])
        return self.pick(
            f"{x}.transpose({d}, {e})", f"{x}.permute({self.random.sample(range(rank), rank)})",
            f"{x}[{self.subscript(x)}]", f"{x}[{self.subscript(x)}]", f"{x}.flatten({min(d, e)}, {max(d, e)})",
            f"{x}.transpose({d}, {e}).reshape(-1)", f"{x}.reshape({x}.shape[::-1])",
            f"{x}.unflatten({d}, ({factor}, -1))", f"{x}.unflatten({d}, (-1, {factor}))", f"{x}.unsqueeze({d})",
            f"{x}.unsqueeze(0).expand(3, *{x}.shape)", f"{x}.transpose({d}, {e}).contiguous()",
            f"{x}.diagonal({self.pick(0, 1, -1)}, {d}, {e})", f"{x}.unfold({d}, 2, {self.pick(1, 2, 3)})",
            f"{x}.chunk(2, {d})[-1]",
        )  # fmt: skip

    def rearrangement(self, x):
        d, pick = self.dim(x), self.pick
        padding = [pick(0, 0, 1, 2, -1) for _ in range(2 * self.dim(x) + 2)]
        return pick(
            f"torch.cat([{x}, {self.full(x)}], {d})", f"torch.stack([{self.full(x)}, {x}], {d})",
            f"torch.cat([{x}.narrow({d}, 0, {pick(0, 1)}), {self.full(x)} + 1, {x}], {d})",
            f"F.pad({x}, {padding}, value={pick(0, 2)})", f"F.pad({x}, {padding})", f"{x}.flip({d})",
            f"{x}.roll({pick(1, -2, 5)}, {d})", f"{x}.repeat_interleave(2, {d})", f"{x}.tile(2)", f"{x}.tril()",
        )  # fmt: skip

    def gather(self, x):
        d = self.dim(x)
        return self.pick(
            f"{x}.index_select({d}, {self.positions(x, d)})",
            f"{x}[{':, ' * d}{self.positions(x, d)} - 1]",
            f"{x}.gather({d}, {self.loaded_positions(x, d)})",
            f"{x}.gather({d}, {x}.argmax({d}, keepdim=True))",
        )

    def scatter(self, x):
        d = self.dim(x)
        distinct, any_ = self.positions(x, d, distinct=True), self.positions(x, d)
        return self.pick(
            f"{x}.float().scatter_add({d}, {self.loaded_positions(x, d)}, {self.full(x)}.float())",
            f"{x}.long().index_add({d}, {any_}, {self.full(x)}.long().index_select({d}, {any_}))",
            f"{x}.index_copy({d}, {distinct}, {self.full(x)}.index_select({d}, {distinct}) + 1)",
            f"{x}.scatter({d}, {x}.argmin({d}, keepdim=True), 5)",
            f"{x}.select_scatter({self.full(x)}.select({d}, -1), {d}, 0)",
        )

    def reduction(self, x):
        d, pick = self.dim(x), self.pick
        dims, keep = sorted({d, self.dim(x)}), pick(True, False)
        wide = f"{x}.{pick('float', 'long', 'double')}()"
        return pick(
            f"{wide}.sum({dims}, {keep})", f"{wide}.sum({d}, {keep})", f"{wide}.sum()", f"{x}.amax({dims}, {keep})",
            f"{x}.argmax({d}, {keep})", f"{x}.argmin()", f"{x}.min({d}, {keep})[{pick(0, 1)}]", f"{wide}.cumsum({d})",
            f"({x} > 3).any({d}, {keep}).int()", f"{x} - {x}.amax({d}, True)", f"{x} + {wide}.sum({dims}, True)",
            f"({wide} - {x}.amin({d}, True)).sum({d}, True) - {self.like(x)}", f"({wide} * {self.like(x)}).sum({d})",
        )  # fmt: skip

    def product(self, x):
        if self.value(x).dim() < 2 or max(self.value(x).shape) > 1100:
            raise Unsuitable
        a, b = f"{x}.float()", f"{self.full(x)}.float()"
        return self.pick(f"{a} @ {b}.mT", f"{a}.mT @ {b}", f"F.linear({a}, {b}, {b}[:, 0])")

    def fallback(self, x):
        d = self.dim(x)
        return self.pick(f"{x}.sort({d})[0]", f"{x}.cummax({d})[0]", f"{x}.float().median({d})[0]")

    def selection(self, x):
        """Goes through a size that depends on the data, and is often 0."""
        limit = self.pick(-9, 0, 3, 99)
        rows, flat = f"{x}[{x}.reshape({x}.shape[0], -1)[:, 0] > {limit}].float()", f"{x}[{x} > {limit}].long()"
        return self.pick(
            f"{rows}.sum(0)", f"torch.cat([{rows} + 1, {x}.float()]).amax(0)", f"{flat}.cumsum(0).remainder(3).sum()",
            f"{x} + ({rows} - {rows}.sum(-1, True)).remainder(3).sum(0)", f"F.pad({flat}, (1, 2)).argmax()",
            f"{x} + ({x} > {limit}).sum().item() % 3", f"({flat} % {flat}.numel()).remainder(3).sum()",
        )  # fmt: skip

    def host_scalars(self, x):
        """On a GPU, these are elements of a CPU tensor."""
        return f"{x} * (torch.arange(4) - 1)[0] + torch.tensor([2, 1, 3])[{self.pick(0, 2)}]"

    def mutation(self):
        x = self.pick(*self.inputs) if self.chance(0.6) else self.operand()
        if 0 in self.value(x).stride() or self.overlaps(x):
            raise Unsuitable
        d, part = self.dim(x), self.subscript(x)
        new, distinct = f"({self.full(x)} + 1)", self.positions(x, d, distinct=True)
        return x, self.pick(
            f"{x}.add_({new})", f"{x}.copy_({new})", f"{x}.copy_({self.like(x)}.clone())", f"{x}.neg_()",
            f"{x}[{part}] = {new}[{part}]", f"{x}[{part}].sub_({new}[{part}])", f"{x}[{part}] = 2",
            f"{x}.index_copy_({d}, {distinct}, {new}.index_select({d}, {distinct}))",
            f"{x}.index_fill_({d}, {self.positions(x, d)}, 3)", f"{x}.sub_({x}.amax({d}, True))",
            f"{x}.copy_({x}.reshape({x}.shape[::-1]).transpose(0, -1).reshape({x}.shape).clone())",
        )  # fmt: skip

    def overlaps(self, x):
        reach = 1
        for stride, size in sorted(zip(self.value(x).stride(), self.value(x).shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    def largest(self, name):
        values = [scope[name] for scope in self.scopes]
        if any(value.numel() > MOST_ELEMENTS or value.dim() > 5 for value in values):
            raise Unsuitable
        sizes = [value.float().abs().nan_to_num_(0, 0) for value in values if value.numel()]
        return max((size.max().item() for size in sizes), default=0)

    def run(self, line):
        try:
            with OnlyDefinedResults() if self.non_finite else contextlib.nullcontext():
                for scope in self.scopes:
                    exec(line, scope)
        except (RuntimeError, TypeError, IndexError, ValueError, ZeroDivisionError) as error:
            raise Unsuitable from error

    def add_value(self):
        kinds = {self.pointwise: 6, self.view: 6, self.rearrangement: 3, self.reduction: 5, self.gather: 1.5}
        kinds |= {self.scatter: 1.5, self.product: 1, self.fallback: 0.6, self.selection: 0.5, self.host_scalars: 0.2}
        (kind,) = self.random.choices(list(kinds), list(kinds.values()))
        x, name = self.operand(), f"v{len(self.lines)}"
        if kind == self.reduction and self.value(x).numel() * self.largest(x) ** 2 > LARGEST_PARTIAL_SUM:
            x = self.inputs[0]
        expression = kind(x)
        self.run(f"{name} = {expression}")
        if (largest := self.largest(name)) > 15:
            is_half = self.value(name).dtype in (torch.bfloat16, torch.float16)
            if largest > (LARGEST_VALUE if is_half else LARGEST_PARTIAL_SUM // 16):
                raise Unsuitable
            expression = f"({expression}).fmod(11)"
            self.run(f"{name} = {expression}")
        self.lines.append(f"{name} = {expression}")
        self.names.append(name)
        self.unused = [other for other in self.unused if other != x] + [name]

    def add_mutation(self):
        x, line = self.mutation()
        try:
            self.run(line)
            if self.largest(x) > 15:
                raise Unsuitable
        except Unsuitable:
            self.replay()
            raise
        self.lines.append(line)

    def write(self):
        length, mutations = self.pick(3, 4, 4, 5, 5, 6, 6, 7, 8, 9, 14), self.pick(0, 0.15, 0.35)
        for _ in range(20 * length):
            if len(self.lines) == length:
                break
            try:
                self.add_mutation() if self.chance(mutations) else self.add_value()
            except Unsuitable:
                continue
        outputs = self.unused + [name for name in self.names if name not in self.unused and self.chance(0.15)]
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return [{', '.join(outputs)}]"])
        return Program(self.seed, f"def program({', '.join(self.inputs)}):\n{body}", self.calls, self.dynamic)


def random_program(seed):
    return Writer(seed).write()
