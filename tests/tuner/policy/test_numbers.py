"""The policy's hand-set numbers are few, named, and each in the ablation benchmark."""

import ast
import runpy

from support.daemon import ROOT

STRUCTURAL = {0, 1, 2, 0.5, 1e-9}


def numbers_in(node):
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return [each for each in constants if type(each) in (int, float)]


def named_and_loose():
    named, loose = set(), []
    for path in [*ROOT.glob("bandit/*.py"), *ROOT.glob("tuner/policy/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.parse(path.read_text()).body:
            parts = list(ast.walk(node.value)) if isinstance(node, ast.Assign) else []
            if parts and numbers_in(node) and not any(isinstance(e, ast.Name) for e in parts):
                names = (e.id for e in ast.walk(node.targets[0]) if isinstance(e, ast.Name))
                named |= {f"{module}.{name}" for name in names}
            else:
                loose += [(module, each) for each in numbers_in(node) if each not in STRUCTURAL]
    return named - {"bandit.bandit.OFF"}, loose


def test_each_is_removed_in_the_benchmark_or_has_a_reason_not_to_be():
    removals = runpy.run_path(ROOT / "benchmarks" / "removals.py")
    excused = {name for names in removals["BEYOND_REPLAY"].values() for name in names}
    named, _ = named_and_loose()
    assert named == removals["NUMBERS"].keys() | excused
    assert len(named) <= 65


def test_none_hides_in_the_code():
    lengths_of_tuples = [("tuner.policy.costs.curve", 5), ("tuner.policy.scoring.totals", 5)]
    assert sorted(named_and_loose()[1]) == lengths_of_tuples
