import re
from itertools import groupby

import pytest

from spectune.tuner.cli.commands import COMMANDS
from spectune.tuner.config import Config, ImageConfig, ModelConfig, RequestConfig, ServerConfig
from spectune.tuner.config.llama_flags import SYNONYMS, VARIABLES
from spectune.tuner.config.llama_rules import RULES
from spectune.tuner.config.settings import shown_default
from spectune.tuner.config.spellings import flag, spellings
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.telemetry.metrics import Metrics
from support.daemon import ROOT


def first_column(page):
    return set(re.findall(r"^\| `([^`{ ]+)", (ROOT / "docs" / page).read_text(), re.M))


def code(*words):
    return ", ".join(f"`{word}`" for word in words if word)


def settings_table(section, *earlier):
    rows = ["| Flag | Default | Meaning | llama-server's variable |", "|---|---|---|---|"]
    for name, field in section.model_fields.items():
        if not any(name in each.model_fields for each in earlier):
            flags = code(flag(name), *spellings(name, field)[1:])
            meaning = re.sub(
                r"(?<![\w`])--?[a-z][a-z-]*", r"`\g<0>`", " ".join(field.description.split())
            )
            rows.append(
                f"| {flags} | {shown_default(field)} | {meaning} | {code(VARIABLES.get(name))} |"
            )
    return rows


def rules_table(*, is_refused):
    rows = ["| Flags | Variables | Here |", "|---|---|---|"]
    for reason, group in groupby(RULES, lambda rule: rule.reason):
        if (rules := list(group))[0].is_refused == is_refused:
            flags = code(*(max(each.spellings, key=len) for each in rules))
            names = code(*(name for each in rules for name in each.variables[:1]))
            rows.append(f"| {flags} | {names} | {reason} |")
    return rows


def synonyms_table():
    rows = ["| Flag | Variable | Sets |", "|---|---|---|"]
    for each in SYNONYMS:
        settings = [
            flag(name) if callable(to) else f"{flag(name)} {to}" if to else flag(f"no_{name}")
            for name, to in each.settings.items()
        ]
        rows.append(f"| {code(*each.spellings)} | {code(*each.variables)} | {code(*settings)} |")
    return rows


def configuration_tables():
    return {
        "Models": settings_table(ModelConfig),
        "Images": settings_table(ImageConfig),
        "Server": settings_table(ServerConfig),
        "Requests": settings_table(RequestConfig),
        "Tuner": settings_table(Config, ModelConfig, ImageConfig, ServerConfig, RequestConfig),
        "Other spellings": synonyms_table(),
        "Flags with no effect": rules_table(is_refused=False),
        "Refused flags": rules_table(is_refused=True),
    }


@pytest.mark.parametrize(("heading", "rows"), configuration_tables().items())
def test_the_configuration_page_says_what_the_settings_say(heading, rows):
    page = (ROOT / "docs" / "configuration.md").read_text()
    section = page.partition(f"# {heading}\n")[2].partition("\n#")[0]
    listed = [line for line in section.splitlines() if line.startswith("|")]
    assert listed == rows, "\n".join([f"The table under {heading} should be:", *rows])


def test_the_commands_page_has_every_command():
    headings = re.findall(r"^## .*", (ROOT / "docs" / "commands.md").read_text(), re.M)
    assert set(re.findall(r"`([a-z]+)", " ".join(headings))) == {each.name for each in COMMANDS}


def test_the_metrics_page_lists_every_metric():
    metrics = Metrics(0.3)
    metrics.watch_tuner(Tuner(Config(), {}))
    metrics.watch_tiles(int)
    metrics.name_devices({"target": "CPU"})
    names = {
        family.name.removeprefix("spectune_") + "_total" * (family.type == "counter")
        for family in metrics.registry.collect()
        if family.name.startswith("spectune_")
    }
    assert first_column("metrics.md") == names


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {link}"
