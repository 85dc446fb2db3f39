import enum
import unittest

import pytest
import torch
from kit_support import names, on_cpu, run_to_success

from flyback.testing import OpInfo, dtypes, instantiate_parametrized_tests, ops, parametrize, reparametrize, subtest

Side = enum.Enum("Side", "LEFT")
NEG = OpInfo("neg", dtypes=[torch.int8, torch.float32], sample_inputs_func=lambda *_: [])


def generic_class(test, *decorators):
    for decorator in reversed(decorators):
        test = decorator(test)
    return type("TestFoo", (unittest.TestCase,), {"test_bar": test})


def cases(*decorators):
    """Each test's name after "test_bar_", with the arguments that it gets apart from the device."""
    seen = {}

    def test(self, device, **arguments):
        seen[self.id().rpartition(".test_bar_")[2]] = arguments

    run_to_success(on_cpu(generic_class(test, *decorators)))
    return seen


def test_stacked_decorators_give_the_cross_product():
    found = cases(parametrize("x", (x for x in [1, 2])), dtypes(torch.int8), parametrize("y, z", [("a", 0.5)]))
    assert found == {f"x_{x}_y_a_z_0_5_cpu_int8": {"x": x, "y": "a", "z": 0.5, "dtype": torch.int8} for x in (1, 2)}


def test_names_hold_no_address():
    values = [object(), lambda: 0, (2, 3), -1, 1, None, True, "a b", torch.half, torch.device("cuda:0"), Side.LEFT, NEG]
    expected = "x0 x1 x2 x_-1 x_1 x_None x_True x_a_b float16 cuda_0 x_LEFT neg"
    assert set(cases(parametrize("x", values))) == {f"{name}_cpu" for name in expected.split()}
    values = [object(), 5, subtest(6, name="six")]
    assert set(cases(parametrize("x", values, name_fn=str))) == {"x0_cpu", "5_cpu", "six_cpu"}


def test_a_set_is_put_in_order():
    found = cases(parametrize("x", {("c",), ("a",), ("d",), ("b",)}))
    assert found == {f"x{index}_cpu": {"x": (letter,)} for index, letter in enumerate("abcd")}


def test_tuples_of_dtypes():
    assert cases(dtypes((torch.int8, torch.bool))) == {"cpu_int8_bool": {"dtypes": (torch.int8, torch.bool)}}


def test_an_adapter_drops_keeps_and_multiplies():
    def adapter(name, arguments):
        if arguments["x"] == 0:
            yield None
        for copy in range(arguments["x"]):
            yield f"{name}_copy{copy}", {**arguments, "copy": copy}

    assert cases(reparametrize(parametrize("x", range(3)), adapter)) == {
        "x_1_copy0_cpu": {"x": 1, "copy": 0},
        "x_2_copy0_cpu": {"x": 2, "copy": 0},
        "x_2_copy1_cpu": {"x": 2, "copy": 1},
    }
    integers_only = lambda name, arguments: None if arguments["dtype"].is_floating_point else [(name, arguments)]
    assert cases(reparametrize(ops([NEG]), integers_only)) == {"neg_cpu_int8": {"op": NEG, "dtype": torch.int8}}


def test_classes_without_devices_and_their_subclasses():
    seen = []

    @instantiate_parametrized_tests
    class TestFoo(unittest.TestCase):
        def test_plain(self):
            seen.append("plain")

        @parametrize("x", [1, 2])
        def test_bar(self, x):
            seen.append(x)

    @instantiate_parametrized_tests
    class TestSub(TestFoo):
        @parametrize("x", [2, 3])
        def test_bar(self, x):
            super().test_bar(-x)

    assert names(TestFoo) == ["test_bar_x_1", "test_bar_x_2", "test_plain"]
    assert names(TestSub) == ["test_bar_x_2", "test_bar_x_3", "test_plain"]
    run_to_success(TestFoo, TestSub)
    assert seen == [1, 2, "plain", -2, -3, "plain"]


def test_a_subclass_loses_no_test_that_its_base_hid_or_replaced():
    class TestFoo(unittest.TestCase):
        def test_plain(self):
            pass

        @parametrize("x", [subtest(1, name="")])
        def test_bar(self, x):
            assert x == 1

    cls = on_cpu(TestFoo).__base__
    for _ in range(2):
        cls = instantiate_parametrized_tests(type("TestSub", (cls,), {}))
        assert run_to_success(cls).testsRun == 2


def test_two_tests_cannot_share_a_name():
    class TestFoo(unittest.TestCase):
        @parametrize("x", [1])
        def test_bar(self, x):
            pass

        def test_bar_x_1(self):
            pass

    for instantiate in (on_cpu, instantiate_parametrized_tests):
        with pytest.raises(ValueError, match=r"TestFoo\.test_bar.*share the name test_bar_x_1"):
            instantiate(TestFoo)


def test_ops_need_a_device():
    with pytest.raises(ValueError, match=r"TestFoo\.test_bar: @ops needs a device"):
        instantiate_parametrized_tests(generic_class(lambda self, op, dtype: None, ops([NEG])))


@instantiate_parametrized_tests
class TestMisuse:
    @parametrize(
        "complaint,decorators",
        [
            ("empty list", [parametrize("x", [])]),
            ("@dtypes has an empty", [dtypes()]),
            ("@ops has an empty", [ops(iter([]))]),
            ("needs a list", [parametrize("x", 3)]),
            ("distinct names", [parametrize("x,x", [(1, 2)])]),
            ("entry 1 has 1", [parametrize("x,y", [(1, 2), 3])]),
            ("'y', which it does not take", [parametrize("x,y", [(1, 2)])]),
            ("'dtype', which it does not take", [parametrize("x", [1]), dtypes(torch.int8)]),
            ("nothing supplies its argument 'x'", []),
            ("two decorators supply 'x'", [parametrize("x", [1]), parametrize("x", [2])]),
            ("comes from its class", [parametrize("x,device", [(1, "cpu")])]),
            ("share the name", [parametrize("x", [1, "1"])]),
            ("pass a list", [parametrize("x", {object(), object()})]),
            ("takes dtypes", [dtypes("float32")]),
            ("takes OpInfos", [ops([torch.neg])]),
            ("an adapter yields", [reparametrize(parametrize("x", [1]), lambda *pair: pair)]),
        ],
    )
    def test_is_an_error_that_names_the_test(self, complaint, decorators):
        generic = generic_class(lambda self, device, x: None, *decorators)
        with pytest.raises((TypeError, ValueError), match=rf"TestFoo\.test_bar: .*{complaint}"):
            on_cpu(generic)
