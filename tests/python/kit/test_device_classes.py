import unittest
from unittest import mock

import pytest
import torch
from kit_support import instantiated, names, on_cpu, run, run_to_success

from flyback.testing import (
    dtypes,
    instantiate_device_type_tests,
    instantiate_parametrized_tests,
    parametrize,
    subtest,
)


@pytest.fixture
def events(monkeypatch):
    """Pretends that there is a GPU, and records what its set-up and teardown do."""
    events = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("init", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: events.append(name))
    return events


def test_each_device_gets_a_real_subclass_with_its_own_state(events):
    seen = []

    class TestFoo(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            super().setUpClass()
            cls.state = cls.device_type

        @staticmethod
        def shout(text):
            return text.upper()

        def test_bar(self, device):
            seen.append((device, self.shout(self.state)))

    scope = instantiated(TestFoo)
    classes = [scope["TestFoo"], scope["TestFooCPU"], scope["TestFooCUDA"]]
    assert [names(cls) for cls in classes] == [[], ["test_bar_cpu"], ["test_bar_cuda"]]
    assert all(issubclass(cls, TestFoo) and cls.__module__ == __name__ for cls in classes)
    run_to_success(*classes)
    assert seen == [("cpu", "CPU"), ("cuda", "CUDA")]
    assert not hasattr(TestFoo, "state")


def test_the_devices_hooks_surround_hooks_that_call_no_super(events):
    class TestFoo(unittest.TestCase):
        setUpClass = classmethod(lambda cls: events.append("setUpClass"))
        tearDownClass = classmethod(lambda cls: events.append("tearDownClass"))

        def setUp(self):
            events.append("setUp")

        def tearDown(self):
            raise RuntimeError("from tearDown")

        def test_bar(self):
            events.append("test")

    assert len(run(instantiated(TestFoo)["TestFooCUDA"]).errors) == 1
    assert events == ["init", "setUpClass", "setUp", "test", "synchronize", "tearDownClass", "empty_cache"]


def test_a_plain_classes_device_hooks_run_even_if_its_own_fail(events):
    class TestFoo:
        def setup_class(cls):
            raise RuntimeError("from the hook")

        def teardown_method(self):
            raise RuntimeError("from the hook")

    cls = instantiated(TestFoo)["TestFooCUDA"]
    for hook in (cls.setup_class, lambda: cls().teardown_method(None)):
        with pytest.raises(RuntimeError, match="from the hook"):
            hook()
    assert events == ["init", "empty_cache", "synchronize"]


def test_a_missing_device_skips_each_test_and_sets_nothing_up(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    class TestFoo(unittest.TestCase):
        setUpClass = classmethod(lambda cls: 1 / 0)

        @parametrize("x", range(3))
        def test_bar(self, device, x):
            raise AssertionError

    result = run(instantiated(TestFoo)["TestFooCUDA"])
    assert result.wasSuccessful()
    assert [reason for _, reason in result.skipped] == ["needs a CUDA device"] * 3


def test_inherited_tests_mixins_and_calls_of_the_base():
    seen = []

    class Mixin:
        def test_mixed(self):
            seen.append("mixed")

    class Base(unittest.TestCase):
        def test_kept(self, device):
            seen.append("kept")

        def test_overridden(self, device):
            seen.append("base")

        def test_removed(self, device):
            raise AssertionError

    class TestFoo(Mixin, Base):
        test_removed = None

        def test_overridden(self, device):
            super().test_overridden(device)
            Base.test_overridden(self, device)
            self.test_mixed()

    foo = on_cpu(TestFoo)

    class TestLater(TestFoo):
        @staticmethod
        def test_static(device):
            seen.append(device)

    class TestOrdinary(Mixin, unittest.TestCase):
        pass

    later = on_cpu(TestLater)
    assert names(foo) == ["test_kept_cpu", "test_mixed_cpu", "test_overridden_cpu"]
    assert names(later) == [*names(foo), "test_static_cpu"]
    assert (names(Base), names(TestFoo), names(TestLater), names(TestOrdinary)) == ([], [], [], ["test_mixed"])
    run_to_success(later)
    assert seen == ["kept", "mixed", "base", "base", "mixed", "cpu"]


def test_unittests_decorators_apply():
    class TestFoo(unittest.TestCase):
        @unittest.skip("above")
        @parametrize("x", [1, 2])
        def test_skipped(self, device, x):
            raise AssertionError

        @dtypes(torch.int8)
        @unittest.expectedFailure
        def test_fails(self, device, dtype):
            raise AssertionError

        @parametrize("x", [subtest(0, decorators=[unittest.expectedFailure]), 1])
        def test_one_value_fails(self, x):
            assert x

        @mock.patch("os.getcwd")
        def test_patched(self, getcwd, device):
            assert isinstance(getcwd, mock.Mock)

    result = run_to_success(on_cpu(TestFoo))
    assert (len(result.skipped), len(result.expectedFailures)) == (2, 2)


def test_a_coroutine_is_awaited():
    class TestFoo(unittest.IsolatedAsyncioTestCase):
        async def test_bar(self, device):
            raise AssertionError(f"ran on {device}")

    [(_, text)] = run(on_cpu(TestFoo)).failures
    assert "ran on cpu" in text


@instantiate_parametrized_tests
class TestSelection:
    @parametrize(
        "options,made",
        [
            ({"only_for": "cuda"}, ["CUDA"]),
            ({"only_for": ["cuda", "cpu"]}, ["CPU", "CUDA"]),
            ({"except_for": "cuda"}, ["CPU"]),
            ({"except_for": ("cpu",)}, ["CUDA"]),
        ],
    )
    def test_devices_that_are_made(self, options, made):
        assert list(instantiated(type("TestFoo", (), {}), **options))[2:] == [f"TestFoo{name}" for name in made]

    @parametrize(
        "options,complaint",
        [
            ({"only_for": "tpu"}, "only_for names the unknown device 'tpu'"),
            ({"except_for": ["cpu", "gpu"]}, "except_for names the unknown device 'gpu'"),
            ({"only_for": "cpu", "except_for": "cpu"}, "in both"),
            ({"only_for": []}, "leave no device"),
        ],
    )
    def test_misuse(self, options, complaint):
        with pytest.raises(ValueError, match=f"TestFoo.*test_bar.*{complaint}"):
            instantiated(type("TestFoo", (), {"test_bar": lambda self, device: None}), **options)


def test_a_class_never_replaces_another():
    with pytest.raises(ValueError, match="already has a TestFooCPU"):
        instantiate_device_type_tests(type("TestFoo", (), {}), {"TestFooCPU": object()})


class TestPlainClass:
    """pytest itself runs these."""

    def setup_class(cls):
        cls.state = cls.device_type

    def setup_method(self, method):
        self.method_name = method.__name__

    @pytest.fixture
    def test_data(self):
        return 7

    @pytest.mark.parametrize("y", [2])
    @parametrize("x", [1])
    def test_takes_fixtures_and_marks(self, tmp_path, device, x, y, test_data):
        assert (tmp_path.is_dir(), x, y, test_data, self.state) == (True, 1, 2, 7, device)
        assert self.method_name == f"test_takes_fixtures_and_marks_x_1_{device}"

    @parametrize("marked", [subtest(True, decorators=[pytest.mark.filterwarnings("default")]), False])
    def test_a_mark_stays_on_its_value(self, request, marked):
        assert (request.node.get_closest_marker("filterwarnings") is not None) == marked


instantiate_device_type_tests(TestPlainClass, globals())
