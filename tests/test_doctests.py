import doctest
import importlib
import pkgutil

import pytest

import spectune.bandit

MODULES = [
    importlib.import_module(each.name)
    for each in pkgutil.iter_modules(spectune.bandit.__path__, "spectune.bandit.")
]
WITH_EXAMPLES = [m for m in MODULES if any(t.examples for t in doctest.DocTestFinder().find(m))]


@pytest.mark.parametrize("module", WITH_EXAMPLES, ids=lambda module: module.__name__)
def test_the_examples_in_docstrings_hold(module):
    assert doctest.testmod(module).failed == 0
