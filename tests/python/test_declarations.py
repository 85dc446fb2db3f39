"""flyback.triton: what a declaration means, which calls its plans take, and what export refuses."""

import contextlib
import itertools
import random
import runpy
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest
import torch
from processes import run_script

import flyback
import flyback.triton as ft
from flyback import _core, _triton
from flyback._cli import main
from flyback.testing import instantiate_device_type_tests, instantiate_parametrized_tests, parametrize
from flyback.triton import _jit
from flyback.triton._arguments import Call

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

EXAMPLE = Path(__file__).parents[2] / "examples" / "triton_kernel.py"


@triton.jit
def affine(x_ptr, out_ptr, alpha, shift, N, x_row, out_row, out_column, BLOCK: tl.constexpr, bias=0.5):
    row = tl.program_id(1)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x_ptr + row * x_row + columns, columns < N).to(tl.float32)
    tl.store(out_ptr + row * out_row + columns * out_column, values * alpha + shift + bias, columns < N)


@triton.jit(do_not_specialize=["plain"])
def typed(out_ptr, wide: tl.int64, small: tl.int8, unsigned: tl.uint16, flag: tl.int1, exact: tl.float64, plain):
    tl.store(out_ptr, wide)
    tl.store(out_ptr + 1, small)
    tl.store(out_ptr + 2, unsigned)
    tl.store(out_ptr + 3, tl.where(flag, 1, 0))
    tl.store(out_ptr + 4, exact)
    tl.store(out_ptr + 5, plain)


@triton.jit
def double(x_ptr, count_ptr, N, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    while start < N:
        at = start + tl.arange(0, BLOCK)
        tl.store(x_ptr + at, 2 * tl.load(x_ptr + at, at < N), at < N)
        start += tl.num_programs(0) * BLOCK
    if count_ptr is not None:
        tl.store(count_ptr, tl.num_programs(0))


@triton.jit
def clear(tiles, BLOCK: tl.constexpr):
    tiles.store([0, 0], tl.zeros((BLOCK, 16), tl.float32))


@triton.jit
def products(x_ptr, N):
    tile = x_ptr + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(N):
        total += tl.dot(tl.load(tile + step * 8192), tl.load(tile + step * 8192 + 4096))
    tl.store(tile, total)


M, N, K, BLOCK = ft.symbols("M N K BLOCK")
x, out = ft.Tensor("x", [M, N], [None, 1]), ft.Tensor("out", [M, N], [None, None])
alpha, shift = ft.Float("alpha"), ft.Integer("shift")
PLAIN = ft.Variant("float32", {"BLOCK": 32})
AFFINE = ft.Declaration(
    inputs=[x, alpha, shift],
    outputs=[out],
    arguments={
        "x_ptr": x,
        "out_ptr": out,
        "alpha": alpha,
        "shift": shift,
        "N": N,
        "x_row": x.stride(0),
        "out_row": out.stride(0),
        "out_column": out.stride(1),
    },
    grid=[ft.cdiv(N, BLOCK), M],
    when=[N != 7],
    variants=[
        ft.Variant("float32", {"BLOCK": 128}, warps=2, multiples_of_16=["N", "x_row"], equal_to_1=["out_column"]),
        ft.Variant("float32", {"BLOCK": 32}, when=[N < 100], wide=["shift"], unaligned=["x_ptr"]),
        ft.Variant(
            {"x": torch.bfloat16, "out": "float32"}, {"BLOCK": 64}, multiples_of_16="N", equal_to_1="out_column"
        ),
    ],
)

SCALARS = {name: ft.Integer(name) for name in ("wide", "small", "unsigned", "flag", "plain")}
SCALARS["exact"] = ft.Float("exact")
six = ft.Tensor("six", [6], dtype="float64")
TYPED = ft.Declaration(
    inputs=SCALARS.values(), outputs=[six], arguments={"out_ptr": six, **SCALARS}, grid=[1], variants=[ft.Variant()]
)

flat, count = ft.Tensor("flat", [N], written=True), ft.Tensor("count", [], dtype="int32")
DOUBLE = ft.Declaration(
    inputs=[flat],
    outputs=[count],
    arguments={"x_ptr": flat, "count_ptr": count, "N": N},
    grid=[ft.min(ft.cdiv(N, BLOCK), ft.multiprocessors)],
    variants=[ft.Variant("int64", {"BLOCK": 128})],
)
IN_PLACE = replace(DOUBLE, outputs=[], arguments={**DOUBLE.arguments, "count_ptr": None})


def giving(declaration=AFFINE, variant=PLAIN, **arguments):
    return replace(declaration, arguments={**declaration.arguments, **arguments}, variants=[variant])


def varied(**fields):
    return replace(AFFINE, variants=[replace(PLAIN, **fields)])


def asker(kernel, declaration, path):
    """Gives why the exported kernel declines a call, or None. CPU tensors stand for a GPU's."""
    ft.export(kernel, declaration, path, target="sm_90")
    router = _core.Router(len(declaration.inputs), len(declaration.outputs), path, None, print, True)
    return lambda *arguments: router.why_declined(list(arguments), [], "sm_90", -1)


def chooser(declaration, dtypes=("float32",)):
    """Gives the variant that the JIT route would launch, or None."""
    plans, variants = _jit.jit_plans(declaration, dtypes)
    counts = len(declaration.inputs), len(declaration.outputs)
    router = _core.Router(*counts, None, plans, lambda plan, _: variants[plan], True)
    return lambda *arguments: router.route(list(arguments))


def only(*inputs, **fields):
    """A declaration to ask, with no kernel."""
    return ft.Declaration(**{"inputs": inputs, "arguments": {}, "grid": 1, "variants": ft.Variant("float32"), **fields})


class TestValues:
    def test_they_print_as_written(self):
        assert repr((M + 1) * N - (K - 2) // 3 % x.stride(-1)) == "(M + 1) * N - (K - 2) // 3 % x.stride(1)"
        assert repr(~((M == 1) | (ft.cdiv(N, 2) >= ft.multiprocessors))) == "(M != 1) & (cdiv(N, 2) < multiprocessors)"
        assert [str(it) for it in AFFINE.variants[1:]] == ["float32, BLOCK=32", "bfloat16/float32, BLOCK=64"]

    def test_they_are_immutable_and_compare_by_content(self):
        constants = {"BLOCK": 32}
        variant = ft.Variant(torch.float32, constants)
        constants["BLOCK"] = 64
        assert len({variant, PLAIN, replace(PLAIN, when=N > 1), AFFINE, replace(AFFINE), replace(AFFINE, grid=M)}) == 4
        with pytest.raises(FrozenInstanceError):
            AFFINE.grid = [1]
        with pytest.raises(TypeError):
            variant.constants["BLOCK"] = 64

    def test_python_cannot_decide_a_condition(self):
        for mistake, message in [
            (lambda: N > 3 and M > 3, r"N > 3 is decided when the kernel is called.*& \| ~"),
            (lambda: 1 < N < 3, "a chain of comparisons"),
            (lambda: min(M, N), "flyback.triton.min"),
            (lambda: M == 1 | N, r"write them as \(M == 1\) \|"),
            (lambda: not N, "N has no value until"),
            (lambda: N / 2, "divide with //"),
            (lambda: N * 0.5, "expected an integer.*0.5"),
            (lambda: ft.Variant(when=[N]), "expected a condition"),
            (lambda: ft.Tensor("t", [M, N], [1]), "'t' has 2 sizes, but 1 strides"),
            (lambda: x.stride(2), "no dim 2"),
        ]:
            with pytest.raises(flyback.InputError, match=message):
                mistake()


class TestConditions:
    def test_they_hold_exactly_where_python_says(self):
        i, j, sized = ft.Integer("i"), ft.Integer("j"), ft.Tensor("sized", [N])
        names = {"i": i, "j": j, "N": N, "cdiv": ft.cdiv, "min": ft.min, "max": ft.max}
        points = list(itertools.product([-17, -2, -1, 0, 1, 3, 16], [-3, 0, 1, 2], map(torch.empty, [0, 1, 2, 5])))
        generator, outcomes = random.Random(0), set()

        def integer(depth):
            if depth == 0:
                return generator.choice(["i", "j", "N", "N", "-i", "(N - 1)", "(2 * N)", "(0 * i + 3)", "(0 * i - 2)"])
            forms = ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "cdiv({}, {})", "min({}, {})"]
            return generator.choice([*forms, "max({}, {})"]).format(
                integer(depth - 1), integer(generator.randrange(depth))
            )

        def comparison():
            return f"({integer(2)} {generator.choice(['==', '!=', '<', '<=', '>', '>='])} {integer(0)})"

        def holds(code, i, j, sized):
            with contextlib.suppress(ZeroDivisionError):
                return eval(code, {"i": i, "j": j, "N": len(sized), "cdiv": lambda a, b: -(-a // b)})
            return False

        for _ in range(300):
            start, negated = f"{comparison()} {generator.choice('&|')}", comparison()
            text, code = f"{start} ~{negated}", compile(f"{start} (not {negated})", "", "eval")
            expected = [holds(code, *point) for point in points]
            outcomes.update(expected)
            try:
                choose = chooser(only(i, j, sized, when=eval(text, names)))
            except flyback.InputError as error:
                assert "can never apply" in str(error) and not any(expected), text
            else:
                assert [choose(*point) is not None for point in points] == expected, text
        assert outcomes == {False, True}

    def test_an_overflow_declines(self):
        choose = chooser(only(shift, ft.Tensor("t", [N]), when=shift * shift * N <= 5))
        assert [choose(value, torch.empty(1)) is not None for value in (-2, 3, 2**32)] == [True, False, False]

    def test_sizes_may_be_expressions(self):
        pair = ft.Tensor("pair", [2 * N]), ft.Tensor("half", [N])
        choose = chooser(only(*pair, shift, outputs=ft.Tensor("rest", [N - shift, 2])))
        assert choose(torch.empty(6), torch.empty(3), 3)
        assert choose(torch.empty(6), torch.empty(3), -1, torch.empty(4, 2))
        assert not choose(torch.empty(7), torch.empty(3), 3)
        assert not choose(torch.empty(6), torch.empty(3), 4)
        assert not choose(torch.empty(6), torch.empty(3), 1, torch.empty(4, 2))

    def test_an_output_that_is_not_declared_contiguous_must_be_passed(self):
        choose = chooser(only(x, outputs=ft.Tensor("columns", [M, N], [1, M])))
        assert not choose(torch.empty(3, 4))
        assert choose(torch.empty(3, 4), torch.empty(4, 3).T)
        assert choose(torch.empty(1, 4))

    def test_the_jit_route_keeps_the_conditions_and_none_of_the_specialisation(self):
        choose = chooser(replace(AFFINE, variants=AFFINE.variants[1::-1]), [torch.float16, "float32"])
        assert str(choose(torch.empty(2, 5).half(), 1.0, 2**40)) == "float16, BLOCK=32"
        assert str(choose(torch.empty(2, 102)[:, 1:], 1.0, 0)) == "float32, BLOCK=128"
        assert choose(torch.empty(2, 7), 1.0, 0) is None
        assert choose(torch.empty(2, 5).double(), 1.0, 0) is None


def passed(kernel, declaration):
    """The bytes of each run-time argument, with a * for one that is assumed to be a multiple of 16."""
    arguments = Call(_triton.formals(kernel), declaration, declaration.variants[0]).arguments

    def show(value):
        if isinstance(value, tuple):
            return f"({' '.join(map(show, value))})"
        return (
            f"{value.passed_bytes}{'*' * value.multiple_of_16}" if isinstance(value, _core.Parameter) else f"={value}"
        )

    return " ".join(map(show, arguments.values()))


class TestSpecialisation:
    def test_what_is_listed(self):
        assert passed(affine, varied()) == "8* 8* 4 4 4 4 4 4 =32 4"
        assert passed(affine, AFFINE) == "8* 8* 4 4 4* 4* 4 0 =128 4"
        assert passed(affine, varied(wide=["shift"], unaligned=["out_ptr"])) == "8* 8 4 8 4 4 4 4 =32 4"

    def test_what_is_proved(self):
        declaration = giving(shift=2**40, N=16 * N + BLOCK, x_row=x.stride(1), out_row=BLOCK + 1, bias=None)
        assert passed(affine, declaration) == "8* 8* 4 8* 4* 0 4 4 =32 =None"
        assert passed(affine, varied(when=(N % BLOCK == 0) & (shift % 8 == 0))) == "8* 8* 4 4 4* 4 4 4 =32 4"

    def test_constants_conditions_and_tuples(self):
        variant = ft.Variant("float32", {"K": 8}, wide="shift[0]", multiples_of_16="x_row")
        declaration = giving(variant=variant, BLOCK=2 * K, shift=(M, (1, x)), x_row=(M, N), N=N > 3, bias=True)
        assert passed(affine, replace(declaration, grid=1)) == "8* 8* 4 (8 (0 8*)) 1 (4* 4*) 4 4 =16 1"

    def test_annotations_and_do_not_specialize(self):
        assert passed(typed, TYPED) == "8* 8 1 2 1 8 4"
        assert (
            passed(typed, giving(TYPED, ft.Variant(), wide=1, small=32, flag=0, exact=1, plain=1)) == "8* 8 1* 2 1 8 4"
        )
        assert passed(typed, giving(TYPED, ft.Variant(), plain=16)).endswith(" 4")


class TestExport:
    def test_reasons_use_the_declarations_names(self, tmp_path, capsys):
        why = asker(affine, AFFINE, tmp_path / "k.flyback")
        rows, half = torch.empty(3, 128), torch.empty(3, 128).bfloat16()
        for taken in [
            (rows, 1.0, -(2**31)),
            (rows[:0], 1.0, 0),
            (rows[:, :0], 1.0, 0),
            (rows[:, 1:6], 1.0, 2**40, torch.empty(5, 3).T),
            (half, 1.0, 0, torch.empty(3, 130)[:, :128]),
            (rows[:1], 1.0, 0, torch.empty(128).as_strided((1, 128), (0, 1))),
        ]:
            assert why(*taken) is None
        for declined, reason in [
            ((rows[:, :7], 1.0, 0), "N != 7"),
            ((half[:, :9], 1.0, 0), "argument 'N' to be a multiple of 16"),
            ((half, 1.0, 2**31), "argument 'shift' to fit in 32 bits"),
            ((half, 1.0, 0, torch.empty(128, 3).T), "argument 'out_column' to be 1"),
            ((half, 1.0, 0, torch.empty(128).expand(3, 128)), "stride 0 of 'out' not to be 0"),
            ((half[:, 1:17], 1.0, 0), "'x' to be aligned to 16 bytes"),
            ((half[:1].expand(65536, 128), 1.0, 0), "a grid of at most 65535 blocks along y"),
        ]:
            assert reason in why(*declined)
        assert main(["inspect", str(tmp_path / "k.flyback")]) == 0
        assert "bfloat16/float32, BLOCK=64" in capsys.readouterr().out

    def test_an_annotated_integer_must_fit_its_type(self, tmp_path):
        why = asker(typed, TYPED, tmp_path / "k.flyback")
        result = torch.empty(6, dtype=torch.float64)
        assert why(-(2**63), -128, 65535, 1, 1, 0.1, result) is None
        assert "'small' to be from -128 to 127" in why(0, 128, 0, 0, 0, 0.1, result)
        assert "'unsigned' to be from 0 to 65535" in why(0, 0, -1, 0, 0, 0.1, result)
        assert "'flag' to be from 0 to 1" in why(0, 0, 0, 2, 0, 0.1, result)

    @pytest.mark.skipif(_triton.descriptor_api() != "stable", reason="needs Triton's stable descriptors")
    def test_a_descriptor_limits_free_strides(self, tmp_path):
        arguments = {"tiles": ft.Descriptor(out, [BLOCK, 16])}
        why = asker(clear, only(x, outputs=out, arguments=arguments, variants=PLAIN), tmp_path / "k.flyback")
        assert why(torch.empty(3, 8)) is None
        assert why(torch.empty(3, 5), torch.empty(3, 8)[:, :5]) is None
        assert "stride 0 of the descriptor tiles to be a multiple of 16 bytes" in why(torch.empty(3, 5))
        assert "the last stride of the descriptor tiles to be 1" in why(torch.empty(3, 4), torch.empty(3, 8)[:, ::2])

    def test_the_example_exports_without_torch(self, tmp_path):
        run_script(f"""
            import runpy, sys
            import flyback.triton as ft
            sys.modules["torch"] = type(sys)("torch")  # for the example's own import, which only its main uses
            example = runpy.run_path({str(EXAMPLE)!r})
            del sys.modules["torch"]
            ft.export(example["axpy"], example["AXPY"], {str(tmp_path / "k.flyback")!r}, target=["sm_90", "sm_90a"])
            assert "torch" not in sys.modules
        """)
        assert _core.describe_bundle(tmp_path / "k.flyback", False).count(b"Variant for sm_90") == 2

    def test_declaring_needs_neither_triton_nor_torch(self):
        printed = run_script("""
            import sys
            sys.modules["torch"] = sys.modules["triton"] = None
            import flyback, flyback.triton as ft
            from flyback.triton._jit import jit_plans
            (N,) = ft.symbols("N")
            x, y = ft.Tensor("x", [N]), ft.Tensor("y", [N + 1])
            declaration = ft.Declaration(inputs=[x], outputs=[y], arguments={}, grid=[N], variants=[ft.Variant("int8")])
            assert len(jit_plans(declaration, ["int8", "int16"])[0]) == 4
            def scale(): pass
            try:
                ft.export(scale, declaration, "k.flyback", target="sm_90")
            except flyback.ToolchainError as error:
                print(error)
        """)
        assert printed.startswith("cannot export scale: Triton is not installed")


MISTAKES = {
    "missing_argument": (
        replace(varied(), arguments={"x_ptr": x, "out_ptr": out, "alpha": 1.0, "shift": 0, "N": N, "x_row": 1}),
        "constants give 'out_row', 'out_column'$",
    ),
    "unknown_argument": (giving(stride=1), "has no argument 'stride'; it takes x_ptr, out_ptr"),
    "argument_given_twice": (giving(BLOCK=64), "'BLOCK' is given twice"),
    "unknown_constant": (varied(constants={"BLOCK": 32, "BLOK": 1}), "'BLOK' is neither an argument"),
    "constant_that_varies": (varied(constants={"BLOCK": N}), "'BLOCK' must be a plain value"),
    "constant_that_is_no_integer": (varied(constants={"BLOCK": 2.5}), "BLOCK is used as an integer, but is 2.5"),
    "constexpr_that_varies": (
        replace(giving(variant=ft.Variant("float32"), BLOCK=N + 1), grid=1),
        r"'BLOCK' must be a constant, but is given N \+ 1",
    ),
    "real_tensor": (giving(x_ptr=torch.ones(1)), "'x_ptr' is a Tensor, where a declaration takes a flyback.triton"),
    "stranger": (giving(x_ptr=ft.Tensor("x", [M])), "'x' is used, but is not one of"),
    "float_for_integer": (giving(TYPED, ft.Variant(), small=0.5), "'small' is annotated as int8, but is given a float"),
    "integer_for_float": (giving(TYPED, ft.Variant(), exact=SCALARS["wide"]), "'exact' is annotated as a float"),
    "tensor_for_integer": (
        giving(TYPED, ft.Variant(), wide=six),
        "'wide' is annotated as int64, but is given a tensor",
    ),
    "constant_out_of_range": (giving(TYPED, ft.Variant(), small=200), "never apply.*'small' to be from -128 to 127"),
    "forbidden_assumption": (giving(TYPED, ft.Variant(equal_to_1="plain")), "'plain'.*do_not_specialize"),
    "wide_but_narrow": (giving(TYPED, ft.Variant(wide="small")), "'small' wide, but the kernel takes it as int8"),
    "multiple_that_is_a_pointer": (varied(multiples_of_16="x_ptr"), "multiples_of_16 lists 'x_ptr'.*'shift', 'N'"),
    "one_that_is_a_constexpr": (varied(equal_to_1="BLOCK"), "equal_to_1 lists 'BLOCK'"),
    "wide_symbol": (varied(wide=[N]), "wide lists N, but takes the name"),
    "unaligned_integer": (varied(unaligned="N"), "unaligned lists 'N'.*'x_ptr', 'out_ptr'"),
    "unbound_symbol": (giving(N=K), "nothing gives K a value"),
    "symbol_only_in_an_expression": (
        replace(AFFINE, inputs=[*AFFINE.inputs, ft.Tensor("t", [2 * K], dtype="int8")]),
        "nothing gives K a value: it must stand alone",
    ),
    "symbol_only_in_an_output": (
        replace(AFFINE, outputs=[out, ft.Tensor("t", [K], [K], dtype="int8")]),
        "nothing gives K a value",
    ),
    "negative_size": (replace(AFFINE, outputs=[out, ft.Tensor("t", [-1], dtype="int8")]), "size 0 of 't' is -1"),
    "huge_number": (giving(N=N * 2**62 * 4), "too large for 64 bits"),
    "duplicate_name": (replace(AFFINE, outputs=[out, x]), "two inputs or outputs are named 'x'"),
    "symbol_as_input": (replace(AFFINE, inputs=[x, N]), "an input must be a Tensor or Integer or Float, not N"),
    "unknown_dtype": (varied(dtype="fp32"), "unknown dtype 'fp32'.*float32"),
    "no_dtype": (varied(dtype={"x": "float32"}), "neither the tensor 'out' nor the variant"),
    "dtype_of_nothing": (varied(dtype={"y": "float32"}), "a dtype to 'y', but the tensors are x, out"),
    "unknown_option": (varied(options={"num_wraps": 4}), "'num_wraps'"),
    "option_given_twice": (varied(warps=2, options={"num_warps": 4}), "both warps and the option num_warps"),
    "no_variants": (replace(AFFINE, variants=[]), "no variants"),
    "false_condition": (varied(when=BLOCK > 32), "never apply: it needs BLOCK > 32"),
    "negative_size_wanted": (varied(when=N < 0), "never apply: it needs N < 0"),
    "contradiction": (varied(when=[N >= 128, 2 * N < 256]), r"never apply: it needs 2 \* N < 256, which its other"),
    "contradicted_assumption": (varied(when=N == 20, multiples_of_16="N"), "never apply.*'N' to be a multiple of 16"),
    "zero_divisor": (giving(N=N // (BLOCK - 32)), "never apply.*divisor BLOCK - 32 not to be 0"),
    "four_dims": (replace(AFFINE, grid=[1, 1, 1, 1]), "from 1 to 3 dims, not 4"),
    "large_grid": (replace(varied(), grid=[1, 1, 2**16]), "at most 65535 blocks along z"),
    "odd_block": (giving(x_ptr=ft.Descriptor(x, [BLOCK, 24])), r"a power of 2 for each of the 2 dims.*\[32, 24\]"),
}


@instantiate_parametrized_tests
class TestBadInput:
    @staticmethod
    def refuses(kernel, declaration, message, folder, target="sm_90"):
        path = folder / "k.flyback"
        path.write_text("older")
        with pytest.raises(flyback.InputError, match=f"^cannot export {kernel.__name__}\\b.*{message}"):
            ft.export(kernel, declaration, path, target=target)
        assert [file.read_text() for file in folder.iterdir()] == ["older"]

    @parametrize("mistake", list(MISTAKES))
    def test_declaration(self, mistake, tmp_path):
        declaration, message = MISTAKES[mistake]
        self.refuses(typed if "plain" in declaration.arguments else affine, declaration, message, tmp_path)

    def test_too_much_shared_memory(self, tmp_path):
        declaration = only(x, arguments={"x_ptr": x, "N": N}, variants=ft.Variant("float16", stages=17))
        self.refuses(products, declaration, "bytes of shared memory, and sm_90 has 232448", tmp_path)

    def test_target(self, tmp_path):
        self.refuses(affine, AFFINE, "needs a GPU target such as 'sm_90', not 'cpu'", tmp_path, ["sm_90", "cpu"])
        self.refuses(affine, AFFINE, "unsupported GPU 'sm_70'", tmp_path, "sm_70")
        self.refuses(affine, AFFINE, "or a list of them, not 90", tmp_path, 90)
        if not torch.cuda.is_available():
            self.refuses(affine, AFFINE, "name a target", tmp_path, None)

    def test_kernel_and_path(self, tmp_path):
        with pytest.raises(flyback.InputError, match="giving is no Triton kernel"):
            ft.export(giving, AFFINE, tmp_path / "k.flyback", target="sm_90")
        with pytest.raises(flyback.InputError, match="affine: the path must name a file in a folder that exists"):
            ft.export(affine, AFFINE, tmp_path / "missing" / "k.flyback", target="sm_90")


def test_a_jit_launch_passes_what_was_declared(monkeypatch):
    launches = []

    class Recorder:
        arg_names = affine.arg_names

        def __getitem__(self, grid):
            return lambda **arguments: launches.append((grid, arguments))

    monkeypatch.setattr(_triton, "jit_function", lambda _: Recorder())
    rows, given = torch.empty(3, 200)[:, :130], torch.empty(130, 3).T
    (made,) = _jit.launch(affine, AFFINE, AFFINE.variants[0], [rows, 2, -5])
    assert _jit.launch(affine, AFFINE, AFFINE.variants[0], [rows, 2, -5, given])[0] is given
    assert _jit.launch(affine, AFFINE, PLAIN, [rows[:0], 2, -5])[0].shape == (0, 130)
    assert made.shape == (3, 130) and made.is_contiguous()
    common = {"x_ptr": rows, "alpha": 2.0, "shift": -5, "N": 130, "x_row": 200, "BLOCK": 128, "num_warps": 2}
    assert launches == [
        ((2, 3), {**common, "out_ptr": made, "out_row": 130, "out_column": 1}),
        ((2, 3), {**common, "out_ptr": given, "out_row": 1, "out_column": 3}),
    ]


def both_routes(kernel, declaration, path):
    """The loaded kernel, and a JIT launch that is called alike."""

    def jit(*arguments, out=None):
        given = arguments if out is None else (*arguments, out)
        return next(iter(_jit.launch(kernel, declaration, declaration.variants[0], given)), None)

    ft.export(kernel, declaration, path)
    return flyback.load(path), jit


class TestOnGpu:
    def test_variants(self, device, tmp_path):
        loaded, jit = both_routes(affine, AFFINE, tmp_path / "k.flyback")
        whole = torch.randint(-50, 50, (5, 320), device=device).float()  # Small integers keep every result exact.
        for call in (loaded, jit):
            for rows in (whole, whole[:, :144], whole[:, 1:70], whole[:1, :1], whole[:0], whole.bfloat16()[:, :48]):
                assert torch.equal(call(rows, 0.25, -3), rows.float() * 0.25 - 2.5)
            assert torch.equal(call(whole[:, :9], 0, 2**40), torch.full((5, 9), 2.0**40, device=device))

            padded = torch.zeros(5, 330, device=device)
            call(whole, 2.0, 1, out=padded[:, :320])
            assert torch.equal(padded, torch.nn.functional.pad(whole * 2 + 1.5, (0, 10)))
            columns = torch.zeros(20, 5, device=device)
            call(whole[:, :20], 2.0, 1, out=columns.T)
            assert torch.equal(columns.T, whole[:, :20] * 2 + 1.5)
            same = whole.clone()
            call(same, -1.0, 0, out=same)
            assert torch.equal(same, 0.5 - whole)

        for rows, reason in [(whole[:, :7], "N != 7"), (whole.double(), "float64"), (whole.bfloat16()[:, :9], "of 16")]:
            with pytest.raises(flyback.InputError, match=reason):
                loaded(rows, 1.0, 0)

    def test_annotated_scalars(self, device, tmp_path):
        ft.export(typed, TYPED, tmp_path / "k.flyback")
        loaded = flyback.load(tmp_path / "k.flyback")
        result = torch.empty(6, dtype=torch.float64, device=device)
        for wide, small, unsigned, flag, plain in [(-(2**50) - 1, -128, 65535, 1, 1), (1, 127, 16, 0, -(2**31))]:
            loaded(wide, small, unsigned, flag, plain, 0.1, six=result)
            assert result.tolist() == [wide, small, unsigned, flag, 0.1, plain]

    def test_in_place_on_a_persistent_grid(self, device, tmp_path):
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
        for declaration in (DOUBLE, IN_PLACE):
            for call in both_routes(double, declaration, tmp_path / f"{len(declaration.outputs)}.flyback"):
                for size, programs in [(300, 3), (100_001, multiprocessors)]:
                    values = torch.arange(size, device=device)
                    result = call(values)
                    assert torch.equal(values, 2 * torch.arange(size, device=device))
                    assert declaration is IN_PLACE or result.item() == programs

    def test_example(self, device, capsys):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        made, written, declined = capsys.readouterr().out.splitlines()
        assert (made, written) == ("[1.0, 3.0, 5.0, 7.0, 9.0]", "[1.0, 0.0, -1.0, -2.0, -3.0]")
        assert "float16" in declined


instantiate_device_type_tests(TestOnGpu, globals(), only_for="cuda")
