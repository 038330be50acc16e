import doctest
import importlib
import pkgutil

import pytest

PACKAGES = [importlib.import_module(f"spectune.{name}") for name in ("bandit", "runtime", "tuner")]
MODULES = PACKAGES + [
    importlib.import_module(each.name)
    for package in PACKAGES
    for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    if not each.name.endswith((".__main__", "._native", "._common"))  # A program, and C++.
]
WITH_EXAMPLES = [m for m in MODULES if any(t.examples for t in doctest.DocTestFinder().find(m))]


@pytest.mark.parametrize("module", WITH_EXAMPLES, ids=lambda module: module.__name__)
def test_the_examples_in_docstrings_hold(module):
    assert doctest.testmod(module).failed == 0
