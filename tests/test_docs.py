import re

from spectune.tuner.config import Config
from spectune.tuner.metrics import Metrics
from spectune.tuner.settings import flag
from spectune.tuner.tuner import Tuner
from support.daemon import ROOT


def first_column(page):
    return set(re.findall(r"^\| `([^`{ ]+)", (ROOT / "docs" / page).read_text(), re.M))


def test_the_configuration_page_lists_every_setting():
    listed = {name for name in first_column("configuration.md") if name.startswith("--")}
    assert listed == set(map(flag, Config.model_fields))


def test_the_metrics_page_lists_every_metric():
    metrics = Metrics(0.3)
    metrics.watch_tuner(Tuner(Config(), {"model", "suffix"}), {"target": "CPU"})
    names = {
        family.name.removeprefix("spectune_") + "_total" * (family.type == "counter")
        for family in metrics.registry.collect()
        if family.name.startswith("spectune_")
    }
    assert first_column("metrics.md") == names


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
