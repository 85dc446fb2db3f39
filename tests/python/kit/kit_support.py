"""Runs generic classes inside the test that defines them."""

import unittest

from flyback.testing import instantiate_device_type_tests


def instantiated(generic, **options):
    """The module's namespace afterwards."""
    scope = {"__name__": generic.__module__, generic.__name__: generic}
    instantiate_device_type_tests(generic, scope, **options)
    return scope


def on_cpu(generic):
    return instantiated(generic, only_for="cpu")[generic.__name__ + "CPU"]


def names(cls):
    return unittest.TestLoader().getTestCaseNames(cls)


def run(*classes):
    result = unittest.TestResult()
    unittest.TestSuite(map(unittest.TestLoader().loadTestsFromTestCase, classes)).run(result)
    return result


def run_to_success(*classes):
    result = run(*classes)
    assert result.wasSuccessful(), [text for _, text in result.errors + result.failures]
    assert result.testsRun > 0
    return result
