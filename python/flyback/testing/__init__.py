"""A kit for testing kernels and backends on each device, under pytest or unittest. See docs/testing.md."""

from flyback.testing._assert_close import assert_close
from flyback.testing._assert_compiles import assert_compiles
from flyback.testing._instantiate import instantiate_device_type_tests, instantiate_parametrized_tests
from flyback.testing._minimize import minimize
from flyback.testing._op_info import OpInfo, SampleInput
from flyback.testing._parametrize import dtypes, ops, parametrize, reparametrize, subtest

__all__ = [
    "OpInfo",
    "SampleInput",
    "assert_close",
    "assert_compiles",
    "dtypes",
    "instantiate_device_type_tests",
    "instantiate_parametrized_tests",
    "minimize",
    "ops",
    "parametrize",
    "reparametrize",
    "subtest",
]
