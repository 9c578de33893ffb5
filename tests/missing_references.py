"""Skips the tests that import torch or coremltools where that is not installed, as on an Intel Mac."""

import pytest


def _skip_if_a_reference_is_missing(error):
    if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "coremltools"):
        pytest.skip(f"needs {error.name}", allow_module_level=True)


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_a_reference_is_missing(error.__cause__)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        _skip_if_a_reference_is_missing(error)
        raise


pytest_runtest_setup = pytest_runtest_call
