"""The kernels, the drafters, a learned head, the arms for each load, and what they all mean."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
from playwright.sync_api import expect

from spectune.tuner.telemetry.status import EventKind
from support.daemon import Daemon, eventually, spectune
from support.page import edit_status, overflowing, values, visit


@pytest.fixture(scope="module")
def learning(tmp_path_factory, tiny_model):
    """A draft model beside a learned head, on stock kernels."""
    folder = tmp_path_factory.mktemp("learning")
    flags = "-m", tiny_model, "-t", 1, "--kernels", "stock", "--cache-dir", folder
    taught = spectune("head", "train", *flags, "--minutes", 0.05, "--state-dir", folder / "state")
    assert taught.returncode == 0, taught.stderr
    daemon = Daemon(folder, *flags, "-md", tiny_model)
    yield daemon
    daemon.kill()


def status_of(daemon):
    return daemon.http.get("/status").json()


def test_the_kernels_in_use_are_named(page, marked_up, learning):
    for daemon in marked_up, learning:
        visit(page, daemon.url)
        kernels = status_of(daemon)["kernels"]
        name, detail = page.locator("[data-role=Kernels] dd").all_inner_texts()
        assert name.endswith(kernels["name"])
        assert detail == (kernels["instructions"] or kernels["reason"])
    assert name.startswith("llama.cpp")


def test_each_drafter_has_its_share_of_the_accepted_tokens(page, serve, tiny_model):
    daemon = serve("-m", tiny_model, "-md", tiny_model, "-t", 1, "--no-tune")
    daemon.complete("a", max_tokens=100, ignore_eos=True)
    visit(page, daemon.url)
    (model,) = (each for each in status_of(daemon)["drafters"] if each["name"] == "model")
    row = page.locator("#drafters .model")
    expect(row.locator("[data-label='Share of accepted tokens']")).to_have_text("100%")
    expect(row.locator("[data-label=Drafted]")).to_have_text(str(model["drafted_tokens"]))
    saved = row.locator("[data-label='Time saved']").inner_text()
    assert saved[0] == ("+" if model["saved_seconds"] > 0 else "−")
    expect(page.locator("#head")).to_be_hidden()


def test_a_learned_head_shows_what_it_knows(page, learning):
    page.set_viewport_size({"width": 320, "height": 740})
    visit(page, learning.url)
    head, card = status_of(learning)["head"], page.locator("#head")
    expect(card).to_contain_text(f"Taught on {head['taught_tokens']:,} tokens")
    assert values(page, "head-positions") == [
        f"Position {at}: {int(100 * each + 0.5)}% accepted"
        for at, each in enumerate(head["acceptance"], start=1)
    ]
    expect(card).to_contain_text("spectune head train")
    assert overflowing(page) == []


def test_each_drafter_that_runs_a_model_has_a_map_and_a_colour(page, learning):
    visit(page, learning.url)
    shown = page.locator(".arm").evaluate_all("cells => cells.map(cell => cell.dataset.arm)")
    arms = status_of(learning)["regimes"]["greedy"]["arms"]
    assert sorted(shown) == sorted(arm["name"] for arm in arms)
    expect(page.locator("#arms table")).to_have_count(2)
    colours = page.locator("#drafters .swatch").evaluate_all(
        "all => all.map(it => getComputedStyle(it).backgroundColor)"
    )
    assert len(set(colours)) == len(status_of(learning)["drafters"])


def test_the_arms_of_a_larger_batch_can_be_chosen(page, marked_up):
    def serve_two():
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda it: marked_up.complete(it, max_tokens=300, ignore_eos=True), "ab"))
        return status_of(marked_up)["regimes"]["greedy"]["loads"].get("2")

    marked_up.http.post("/reset")
    visit(page, marked_up.url)
    expect(page.locator("#load")).to_be_hidden()
    pair = eventually(serve_two)
    page.get_by_text("Up to 2").click()
    for arm in (each for each in pair["arms"] if each["pulls"]):
        cell = page.locator(f"[data-arm='{arm['name']}']")
        expect(cell).to_have_attribute("data-value", re.compile(f"played {arm['pulls']:,} step"))
    expect(page.locator(".arm.leader")).to_have_attribute("data-arm", pair["leader"])


def test_each_kind_of_arm_that_the_daemon_has_is_explained(page, marked_up, serve, tiny_model):
    kinds = page.locator("#arm-meanings dt")
    visit(page, marked_up.url)
    assert kinds.all_inner_texts() == ["off", "adaptive", "nN-pP, the grid"]
    expect(page.locator("#arm-meanings dd").last).to_contain_text("up to N tokens")
    visit(page, serve("-m", tiny_model, "-t", 1, "--lookahead", "3,3,3").url)
    assert kinds.all_inner_texts() == ["off", "lookahead"]


def test_each_kind_of_event_is_explained_at_its_newest_entry_and_in_a_list(page, marked_up):
    kinds = get_args(EventKind)
    events = [
        {"number": number, "unix_seconds": 0, "kind": kind, "arms": ["off"]}
        for number, kind in enumerate(kinds * 2, start=1)
    ]
    edit_status(page, lambda status: status.update(events=events))
    visit(page, marked_up.url)
    titles = page.locator("#event-meanings dt").all_inner_texts()
    sentences = page.locator("#event-meanings dd").all_inner_texts()
    meanings = dict(zip(titles, sentences, strict=True))
    assert len(set(sentences)) == len(kinds)
    newest = page.locator("#events li").all()[: len(kinds)]
    for entry in newest:
        assert entry.locator(".meaning").inner_text() == meanings[entry.locator("b").inner_text()]
    expect(page.locator("#events .meaning")).to_have_count(len(kinds))


@pytest.mark.parametrize("needs_state_dir", [True, False])
def test_the_advice_to_train_a_head_shows_its_command_as_text(page, marked_up, needs_state_dir):
    page.set_viewport_size({"width": 320, "height": 740})
    visit(page, marked_up.url)
    expect(page.locator("#advice")).to_be_hidden()
    command = f"spectune head train -m '/<b id=named>/{'long' * 30}.gguf'"
    advice = {"gain": 1.25, "command": command, "needs_state_dir": needs_state_dir}
    edit_status(page, lambda status: status.update(head_advice=advice))
    expect(page.locator("#advice")).to_contain_text("Estimated gain on prose: 1.25×")
    expect(page.locator("#advice code")).to_have_text(command)
    expect(page.locator("#advice-folder")).to_be_visible(visible=needs_state_dir)
    assert overflowing(page) == []
