"""A pytest plugin that keeps one case of each test, and fails unless these reach every generator."""

from dataclasses import replace

import pytest

from sporeling.backends.cpu import registry
from sporeling.backends.cpu.kernels import maps

_unused = {each.write for each in registry._GENERATORS.values()} - {maps.elementwise}  # which only names its operators


def _watched(generator):
    def write(*arguments):
        _unused.discard(generator.write)
        generator.write(*arguments)

    return replace(generator, write=write)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    registry._GENERATORS.update({op: _watched(generator) for op, generator in registry._GENERATORS.items()})
    first_cases = {item.function: item for item in reversed(items)}
    items[:] = reversed(first_cases.values())


def pytest_sessionfinish(session):
    if _unused:
        print("\nno test ran", *sorted(f"{write.__module__}.{write.__name__}" for write in _unused))
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
