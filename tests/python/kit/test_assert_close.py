import dataclasses
import math

import pytest
import torch

from flyback.testing import assert_close, dtypes, instantiate_device_type_tests


def complaint(actual, expected, **options):
    with pytest.raises(AssertionError) as raised:
        assert_close(actual, expected, **options)
    return str(raised.value)


class TestAssertClose:
    def test_tolerance_follows_the_dtype(self, device):
        x = torch.ones(4, device=device)
        assert_close(x.bfloat16() + 2**-7, x.bfloat16())
        assert_close(x + 2**-7, x, rtol=0, atol=0.01)
        assert_close(x + 2**-20, x)
        assert "4 / 4" in complaint(x + 2**-7, x)
        assert "4 / 4" in complaint(x.double() + 2**-20, x.double())
        assert "4 / 4" in complaint(x.long() * 2**60 + 1, x.long() * 2**60)

    def test_looks_into_dataclasses(self, device):
        box, x = dataclasses.make_dataclass("Box", ["content"]), torch.ones(4, device=device)
        assert_close(box(x + 2**-20), box(x))
        assert "At item [0].content" in complaint([box(x + 1)], [box(x)])

    def test_gives_the_count_size_and_place_of_the_worst(self, device):
        expected = torch.ones(2, 3, device=device)
        actual = expected.clone()
        actual[0, 1], actual[1, 2] = 1.5, 4
        text = complaint({"a": [1, actual], "b": 2.0}, {"a": [1, expected], "b": 3.0})
        for part in ("At item ['a'][1]", "2 / 6", "difference: 3.0 at index (1, 2)", "At item ['b']"):
            assert part in text

    @dtypes(torch.float8_e4m3fn, torch.float8_e5m2)
    def test_float8_is_compared_bit_for_bit(self, device, dtype):
        expected = torch.tensor([[math.nan, 0.0], [1.0, 2.0]], device=device).to(dtype).t()
        actual = torch.tensor([[math.nan, -0.0], [1.0, 8.0]], device=device).to(dtype).t()
        assert_close(expected.clone(), expected)
        text = complaint(actual, expected, rtol=9, atol=9)
        assert "2 / 4" in text
        assert "First mismatch at index (1, 0): -0.0 (0x80), but 0.0 (0x00) is expected" in text
        assert "index ()" in complaint(actual[1, 1], expected[1, 1])
        assert "shape" in complaint(actual[:1], expected)
        assert "dtype" in complaint(expected, expected.float())
        assert_close(expected, expected.float(), check_dtype=False, equal_nan=True)


instantiate_device_type_tests(TestAssertClose, globals())


def test_numbers_and_other_leaves():
    assert_close((0.1 + 0.2, 3, True, 1j, "text", None, torch.int8), [0.3, 3, True, 1j, "text", None, torch.int8])
    assert_close(math.nan, math.nan, equal_nan=True)
    assert "nan" in complaint(math.nan, math.nan)
    assert "'a', but 'b'" in complaint(["a"], ["b"])


def test_structures_that_differ():
    x = torch.ones(1)
    assert "[0]: The lengths differ" in complaint([[x]], [[x, x]])
    assert "['b'] are missing and ['a'] are not expected" in complaint({"a": x}, {"b": x})
    for other in ([x], None, 1.0, "x"):
        assert "types differ" in complaint(x, other)
    assert complaint(list(range(12)), [-1] * 12).endswith("2 more items differ.")


def test_messages_and_half_given_tolerances():
    assert complaint(1, 2, msg="mine") == "mine"
    assert complaint("a", "b", msg=lambda text: f"mine: {text}").startswith("mine: The values differ")
    with pytest.raises(ValueError, match="both rtol and atol"):
        assert_close(1.0, 1.0, rtol=0.1)
