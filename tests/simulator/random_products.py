"""Seeded programs of half-precision products among random neighbours, written as Python source."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F

ROWS = [1, 2, 3, 8, 16, 17, 24, 32, 48, 64, 65, 72, 80, 130, 136]
COLUMNS = [1, 2, 7, 8, 16, 16, 24, 32, 48, 50, 64, 72, 80, 136, 144, 272]
DEPTHS = [1, 5, 8, 16, 16, 24, 32, 40, 48, 64, 72, 80, 100, 136, 144, 1040]
UNARY = [
    "{}.relu()",
    "F.gelu({})",
    "F.silu({})",
    "{}.tanh()",
    "{}.sigmoid()",
    "-{}",
    "{} * 0.5 + 1",
    "{}.clamp(-1, 0.5)",
    "{}.float()",
    "{}.float().sin().to(HALF)",
    "{}.to(HALF)",
    "{}.clone()",
]
BINARY = ["{} + {}", "{} - {}", "{} * {}", "F.silu({}) * {}", "torch.maximum({}, {})", "{}.tanh() - 2 * {}"]
LAYOUTS = [
    "{x}.transpose({d}, {e})",
    "{x}.transpose({d}, {e}).contiguous()",
    "{x}.mT.contiguous()",
    "{x}.flatten()",
    "{x}.flatten(0, 1)",
    "{x}.flatten(-2)",
    "{x}.unflatten({d}, (2, -1))",
    "{x}.unflatten({d}, (-1, 2))",
    "{x}.unflatten(-1, (-1, 8)).transpose(-2, -3).contiguous()",
    "{x}.mT.reshape({x}.shape)",
    "{x}.reshape({x}.mT.shape)",
    "{x}.reshape(-1, 8)",
    "{x}.flip({d})",
    "{x}.roll(3, {d})",
    "{x}.narrow({d}, 1, {x}.shape[{d}] - 1)",
    "{x}.narrow({d}, 0, {x}.shape[{d}] // 2)",
    "{x}.select({d}, -1)",
    "{x}[..., 8:]",
    "{x}[..., ::2]",
    "{x}.expand(2, *{x}.shape)",
    "F.pad({x}, (1, 7))",
    "{x}.tril()",
    "{x}.index_select({d}, torch.arange({x}.shape[{d}]) // 2)",
]
HALVES = [
    ("{x}.chunk(2, -1)[0]", "{x}.chunk(2, -1)[1]"),
    ("{x}.chunk(2, -1)[1]", "{x}.chunk(2, -1)[0]"),
    ("{x}.chunk(2, -1)[0].mT", "{x}.chunk(2, -1)[1].mT"),
    ("{x}.chunk(2, {d})[0]", "{x}.chunk(2, {d})[1]"),
    ("{x}.chunk(4, -1)[0]", "{x}.chunk(4, -1)[2]"),
    ("{x}[..., ::2]", "{x}[..., 1::2]"),
    ("{x}", "{x}.flip({d})"),
]
REDUCTIONS = ["{x}.mean({d})", "{x}.amax({d}, keepdim=True)", "{x}.softmax({d})", "{x} - {x}.mean({d}, keepdim=True)"]
KINKS = ["relu", "clamp", "max"]  # where rounding decides a gradient
MOST_ELEMENTS = 60_000


class Input(NamedTuple):
    values: list  # for each call
    layout: str
    alignment: int  # of its start and rows, in elements, unless it is dense
    requires_grad: bool

    def tensor(self, call, dtype):
        """What lies between and around its elements is NaN."""
        value = self.values[call].to(dtype)
        if "transposed" in self.layout:
            value = value.mT
        length = value.shape[-1]
        stride = length if "dense" in self.layout else math.ceil(length / self.alignment) * self.alignment
        start = self.alignment if "sliced" in self.layout else 0
        tensor = torch.full((*value.shape[:-1], stride + 2 * start), torch.nan, dtype=dtype)
        if "interleaved" in self.layout:
            tensor = tensor.transpose(0, 1).contiguous().transpose(0, 1)
        tensor = tensor[..., start : start + length].copy_(value)
        return (tensor.mT if "transposed" in self.layout else tensor).detach().requires_grad_(self.requires_grad)


class Program:
    """A dynamic one has two calls, of different sizes. Sizes here are tuples, with a number for each call."""

    def __init__(self, seed):
        self._random, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype = self._random.choice([torch.bfloat16, torch.float16])
        self.is_dynamic, self.has_gradient = self._chance(0.2), self._chance(0.15)
        self.calls = range(2 if self.is_dynamic else 1)
        self._scopes = [{"torch": torch, "F": F, "HALF": torch.float32} for _ in self.calls]
        self._inputs, self._lines, self._values, self._unread, self._lefts = {}, [], [], [], []

        self._first_product()
        steps = {self._unary: 4, self._broadcast: 4, self._layout: 4, self._halves: 2, self._meet: 2, self._cat: 1}
        steps |= {self._reduce: 1, self._sibling: 2, self._gated_pair: 2, self._chained: 2, self._update: 1}
        for step in self._random.choices(list(steps), list(steps.values()), k=self._random.randint(1, 7)):
            step()
        outputs = [name for name in self._values if name in self._unread or self._chance(0.15)]
        lines = [f"def program({', '.join(self._inputs)}):", *self._lines, f"return [{', '.join(outputs)}]"]
        self.source = "\n    ".join(lines)

    def function(self, dtype):
        scope = {"torch": torch, "F": F, "HALF": dtype}
        exec(self.source.replace(".float()", ".double()") if dtype == torch.float64 else self.source, scope)
        return scope["program"]

    def arguments(self, call, dtype):
        return [it.tensor(call, dtype) for it in self._inputs.values()]

    def _chance(self, probability):
        return self._random.random() < probability

    def _size(self, choices):
        size = self._random.choice(choices)
        growth = self._random.choice([0, 16, 48]) if size > 3 else 2 * (size > 1)
        return tuple(size + call * growth for call in self.calls)

    def _fixed(self, size):
        return (size,) * len(self.calls)

    def _shape(self, name):
        return list(zip(*(scope[name].shape for scope in self._scopes), strict=True))

    def _input(self, shape, layout="dense", scale=1.0, is_updated=False):
        name = f"in{len(self._inputs)}"
        sizes = [[size[call] for size in shape] for call in self.calls]
        values = [(torch.randn(it, generator=self._generator) * scale).to(self.dtype) for it in sizes]
        alignment = 16 if self.is_dynamic else 8  # all that is guarded of a dynamic stride is that 16 divides it
        self._inputs[name] = Input(values, layout, alignment, self.has_gradient and not is_updated)
        for scope, value in zip(self._scopes, values, strict=True):
            scope[name] = value.float()
        return name

    def _matrix(self, shape, scale=1.0):
        if len(shape) == 3 and self._chance(0.2):
            return self._let(f"{self._matrix(shape[1:], scale)}.expand({self._input(shape[:1])}.shape[0], -1, -1)")
        layout = self._random.choice(["padded", "sliced"]) + self._random.choice(["", " transposed"])
        return self._input(shape, layout + (" interleaved" if len(shape) == 3 and self._chance(0.3) else ""), scale)

    def _let(self, expression):
        """Its name, unless it does not suit its operands' shapes."""
        if self.has_gradient and any(kink in expression for kink in KINKS):
            return None
        try:
            values = [eval(expression, scope) for scope in self._scopes]
        except (RuntimeError, IndexError):
            return None
        if not all(value.dim() and 0 < value.numel() <= MOST_ELEMENTS for value in values):
            return None
        name = f"v{len(self._lines):02}"
        for scope, value in zip(self._scopes, values, strict=True):
            scope[name] = value
        self._lines.append(f"{name} = {expression}")
        self._unread = [it for it in self._unread if it not in expression]
        return name

    def _add(self, expression):
        if name := self._let(expression):
            self._values.append(name)
            self._unread.append(name)
        return name

    def _pick(self):
        return self._values[-1] if self._chance(0.65) else self._random.choice(self._values)

    def _filled(self, pattern, x):
        d, e = (self._random.randrange(len(self._shape(x))) for _ in range(2))
        return pattern.format(x=x, d=d, e=e)

    def _broadcastable(self, shape):
        shape = [size if self._chance(0.6) else self._fixed(1) for size in shape]
        shape = shape[self._random.randrange(len(shape)) :] if self._chance(0.3) else shape
        layouts = ["dense", "dense", "sliced", *(["dense transposed"] if len(shape) > 1 else [])]
        return self._input(shape, self._random.choice(layouts))

    def _bias(self, columns):
        """Sometimes a row of an earlier value, which may be a product."""
        earlier = [it for it in self._values if self._shape(it)[-1] == columns]
        if not earlier or self._chance(0.6):
            return self._input([columns])
        x = self._random.choice(earlier)
        return self._let(f"{x}.reshape(-1, {x}.shape[-1])[-1].to(HALF)")

    def _product(self, left, columns):
        *batches, rows, depth = self._shape(left)
        scale = depth[0] ** -0.5
        form = self._random.choice(["matmul", "added", "linear"])
        if form == "linear":
            bias = self._bias(columns) if self._chance(0.6) else None
            return self._add(f"F.linear({left}, {self._matrix([columns, depth], scale)}, {bias})")
        if form == "matmul" or len(batches) > 1:
            own = batches if len(batches) == 1 and self._chance(0.7) else []
            return self._add(f"{left} @ {self._matrix([*own, depth, columns], scale)}")
        bias, right = self._broadcastable([*batches, rows, columns]), self._matrix([*batches, depth, columns], scale)
        factors = self._random.choice(["", "", "", ", alpha=0.5", ", beta=2", ", beta=0, alpha=-1"])
        return self._add(f"torch.{'baddbmm' if batches else 'addmm'}({bias}, {left}, {right}{factors})")

    def _first_product(self):
        while not self._values:
            self._inputs, self._lines = {}, []
            batches = [self._size([1, 2, 3])] if self._chance(0.4) else []
            left = self._matrix([*batches, self._size(ROWS), self._size(DEPTHS)])
            if self._chance(0.25):
                left = self._let(self._random.choice(UNARY[:8]).format(left))
            if left and self._product(left, self._size(COLUMNS)):
                self._lefts.append(left)

    def _sibling(self):
        left = self._random.choice(self._lefts)
        for _ in range(self._random.choice([1, 1, 2, 4])):
            if self._product(left, self._size(COLUMNS)) and self._chance(0.4):
                self._unary()

    def _gated_pair(self):
        left, columns = self._random.choice(self._lefts), self._size(COLUMNS)
        pair = [self._product(left, columns) for _ in range(2)]
        if all(pair):
            self._add(self._random.choice(BINARY).format(*self._random.sample(pair, 2)))

    def _chained(self):
        x = self._pick()
        if len(self._shape(x)) < 2 or not (left := self._let(f"{x}.to(HALF)")):
            return
        *_, rows, columns = self._shape(left)
        if self._chance(0.3):
            self._add(f"{self._matrix([self._size(ROWS), rows], rows[0] ** -0.5)} @ {left}")
        elif self._chance(0.2):
            self._add(f"{left} @ {left}.mT / {columns[0]}")
        elif self._product(left, self._size(COLUMNS)):
            self._lefts.append(left)

    def _unary(self):
        self._add(self._random.choice(UNARY).format(self._pick()))

    def _broadcast(self):
        x = self._pick()
        self._add(self._random.choice(BINARY).format(*self._random.sample([x, self._broadcastable(self._shape(x))], 2)))

    def _layout(self):
        if self._add(self._filled(self._random.choice(LAYOUTS), self._pick())) and self._chance(0.6):
            self._random.choice([self._unary, self._broadcast])()

    def _halves(self):
        self._add(self._filled(self._random.choice(BINARY).format(*self._random.choice(HALVES)), self._pick()))

    def _meet(self):
        x = self._pick()
        others = [it for it in [*self._values, *self._inputs] if self._shape(it) == self._shape(x)]
        self._add(self._random.choice(BINARY).format(x, self._random.choice(others)))

    def _cat(self):
        x = self._pick()
        other = self._random.choice([it for it in self._values if self._shape(it) == self._shape(x)])
        self._add(self._filled(f"torch.{self._random.choice(['cat', 'stack'])}([{{x}}, {other}], {{d}})", x))

    def _reduce(self):
        self._add(self._filled(self._random.choice(REDUCTIONS), self._pick()))

    def _update(self):
        """Of a new input, or of one that products read before and after."""
        x = self._pick()
        if self.has_gradient or self._chance(0.5):
            target = self._input(self._shape(x), self._random.choice(["dense", "sliced"]), is_updated=True)
            self._lines.append(f"{target}.{self._random.choice(['add_', 'copy_', 'mul_'])}({x}.detach())")
            return
        target = self._random.choice(list(self._inputs))
        self._lines.append(f"{target}.add_({x})" if self._shape(target) == self._shape(x) else f"{target}.neg_()")
