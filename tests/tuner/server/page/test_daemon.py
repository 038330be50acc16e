"""The page while its daemon is paused, gone, restarted or serving other clients."""

import re
import signal

import pytest
from playwright.sync_api import expect

from support import tiny
from support.daemon import eventually
from support.page import compare, edit_status, hold_run, start_comparing, until_held, visit


@pytest.fixture
def restart(serve):
    """At the same address, so the first daemon's client reaches the second."""

    def restart(daemon, *flags):
        assert daemon.stop() == 0
        second = serve(*flags, "--port", daemon.url.rpartition(":")[2], wait=False)
        second.http.base_url = daemon.url
        eventually(lambda: second.status() == 200)

    return restart


def test_a_paused_daemon_is_not_live_and_its_run_does_not_count(page, marked_up):
    visit(page, marked_up.url)
    hold_run(page, 2)
    start_comparing(page)
    until_held(page)
    marked_up.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#state")).to_have_text("Not answering")
        expect(page.locator("#trouble")).to_contain_text("It may be paused")
        expect(page.locator("#freeze")).to_be_disabled()
    finally:
        marked_up.process.send_signal(signal.SIGCONT)
    page.evaluate("releaseRun()")
    expect(page.locator("#state")).to_have_text("Live")
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("#auto [role=alert]")).to_contain_text("paused during this run")
    expect(page.locator(".badge")).to_have_count(0)


def test_a_step_that_does_not_end_is_not_live(page, marked_up):
    edit_status(page, lambda status: status["load"].update(step_seconds=45))
    page.goto(marked_up.url)
    expect(page.locator("#state")).to_have_text("Waiting")
    expect(page.locator("#trouble")).to_contain_text("One step has run for 45.0 s")


def test_a_daemon_that_is_gone_is_explained_in_plain_words(page, serve, tiny_model):
    daemon = serve("-m", tiny_model, "-md", tiny_model, "-t", 1)
    visit(page, daemon.url)
    daemon.kill()
    expect(page.locator("#state")).to_have_text("Offline")
    compare(page)
    page.get_by_role("button", name="Sweep K").click()
    for place in "#trouble", "#baseline [role=alert]", "#sweep-note":
        expect(page.locator(place)).to_contain_text("The daemon cannot be reached. Check that")
    expect(page.locator("#trouble")).to_contain_text(re.compile(r"figures below are from \d"))
    assert "fetch" not in page.locator("body").inner_text()


def test_the_view_follows_the_traffic_until_the_reader_chooses(page, marked_up):
    def serve_sampled(tokens):
        marked_up.complete("a", max_tokens=tokens, ignore_eos=True, temperature=1)

    marked_up.http.post("/reset")
    visit(page, marked_up.url)
    expect(page.get_by_label("Greedy")).to_be_checked()
    serve_sampled(41)
    expect(page.get_by_label("Sampled")).to_be_checked()
    expect(page.locator("#figures")).to_contain_text("for one sampled request")
    expect(page.locator(".arm.played").first).to_be_visible()
    page.get_by_text("Greedy", exact=True).click()
    serve_sampled(11)
    expect(page.locator("#figures")).to_contain_text("all 50 tokens")
    expect(page.get_by_label("Greedy")).to_be_checked()
    expect(page.locator("#no-traffic")).to_contain_text("No greedy request")


def test_a_restart_shows_what_was_restored_until_a_reset(page, serve, restart, tiny_model):
    flags = "-m", tiny_model, "-t", 1
    daemon = serve(*flags)
    daemon.complete("a", max_tokens=301, ignore_eos=True, temperature=1)
    visit(page, daemon.url)
    expect(page.locator("#restored")).to_be_hidden()
    learned = page.locator("#figures").inner_text()
    restart(daemon, *flags)
    for _ in "left open", "opened anew":
        expect(page.locator("#restored")).to_contain_text("learned from 300 tokens")
        expect(page.locator("#events li").last).to_contain_text("Restored")
        expect(page.locator("#positions")).to_contain_text("What the tuner learned is kept")
        expect(page.get_by_label("Sampled")).to_be_checked()
        assert page.locator("#figures").inner_text() == learned
        for arm in daemon.http.get("/status").json()["regimes"]["sampled"]["arms"]:
            expect(page.locator(f"[data-arm={arm['name']}]")).to_have_text(f"{arm['speedup']:.2f}")
        page.reload()
    daemon.http.post("/reset")
    expect(page.locator("#events")).to_contain_text("everything forgotten")
    expect(page.locator("#restored")).to_be_hidden()


@pytest.mark.parametrize("is_polling", [True, False], ids=["a poll tells", "a run tells"])
def test_runs_of_different_models_are_never_compared(
    page, serve, restart, tiny_model, tmp_path, is_polling
):
    daemon = serve("-m", tiny_model, "-md", tiny_model, "-t", 1)
    visit(page, daemon.url)
    compare(page)
    if not is_polling:
        page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    other = tiny.write_llama(tmp_path / "other.gguf", words=tiny.WORDS[::-1])
    restart(daemon, "-m", other, "-t", 1)
    if is_polling:
        expect(page.locator("#cleared")).to_be_visible()
        expect(page.locator("#baseline .answer")).to_be_empty()
    page.get_by_role("button", name="Run Tuner").click()
    expect(page.locator("#auto .cause")).to_contain_text("Run the baseline")
    expect(page.locator(".badge, #speedups circle, .fastest:visible")).to_have_count(0)
    expect(page.locator("#baseline .answer")).to_be_empty()


def test_a_freeze_outlasts_a_restart(page, serve, restart, tiny_model):
    flags = "-m", tiny_model, "-t", 1
    daemon = serve(*flags)
    visit(page, daemon.url)
    page.locator("#freeze").click()
    expect(page.locator("#state")).to_have_text("Frozen")
    restart(daemon, *flags)
    page.goto(daemon.url)
    expect(page.locator("#state")).to_have_text("Frozen")
    expect(page.locator("#frozen")).to_be_visible()


def test_a_long_prefill_has_a_bar_and_is_no_trouble(page, marked_up):
    prefill = {
        "prompt_tokens": 20000,
        "cached_tokens": 3000,
        "prefilled_tokens": 2000,
        "seconds": 40,
    }
    edit_status(page, lambda status: status["load"].update(step_seconds=45, prefills=[prefill]))
    visit(page, marked_up.url)
    expect(page.locator("#prefills")).to_contain_text("5,000 of 20,000 tokens, at 50.0 a second")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "5000")
