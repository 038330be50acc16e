"""Every command, flag, setting, route, field and metric of a release is still there."""

import json
import re
from pathlib import Path

import pytest

from support.surface import collect, fields

RELEASES = sorted(Path(__file__).parent.glob("*/surface.json"))
REMOVED = re.compile(r"learn\b|head\.(is_learning|waiting_tokens|round|improvements)", re.I)
"""What went with --learn. CHANGELOG.md has the upgrade step."""
OF_THE_TESTS = ("variables: LLAMA_SERVER", "variables: LLAMA_SOURCE")
"""These were set while a release's names were collected. The daemon has never read them."""


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return collect(tmp_path_factory.mktemp("surface"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_nothing_public_has_been_removed(today, release):
    promised = json.loads(release.read_text())
    missing = sorted(promised.keys() - today.keys())
    for heading in promised.keys() & today.keys():
        missing += [
            f"{heading}: {name}" for name in promised[heading] if name not in today[heading]
        ]
    missing = [each for each in missing if not REMOVED.search(each)]
    missing = [each for each in missing if each not in OF_THE_TESTS]
    assert not missing, "\n".join(missing)


def test_fields_are_named_through_lists_and_without_keys_that_are_data():
    value = {"a": [{"b": None}, {"c": 1}], "contenders": {"tuned": {"d": []}}}
    expected = {"a", "a[].b", "a[].c", "contenders", "contenders.*", "contenders.*.d"}
    assert set(fields(value)) == expected
