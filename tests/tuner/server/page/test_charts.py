"""Sweeps, and the charts by keyboard, by touch and on a phone."""

import re

import pytest
from playwright.sync_api import expect

from support.page import compare, hold_run, overflowing, sweep, until_held, values, visit

CHARTS = "positions", "lengths", "speedups", "arms", "costs"
"""In the order that Tab reaches them, with at most three other stops between two."""


def measured(page):
    return re.findall(r"K = (\d+):.*measured speed-up (\S+)", "\n".join(values(page, "speedups")))


def test_a_sweep_measures_seven_lengths_and_a_new_prompt_drops_them(page, marked_up):
    visit(page, marked_up.url)
    page.get_by_label("Answer length").fill("32")
    sweep(page)
    speedups = dict(measured(page))
    assert list(speedups) == ["1", "2", "3", "5", "7", "11", "15"]
    best = re.match(r"K = (\d+) was the fastest", page.locator("#sweep-note").inner_text())[1]
    expect(page.locator("#speculative h3")).to_have_text(f"Fixed K = {best}")
    expect(page.locator("#speculative .badge b")).to_have_text(speedups[best])
    assert speedups[best] == max(speedups.values(), key=lambda each: float(each[:-1]))
    compare(page, "Another")
    expect(page.locator("#speedups circle")).to_have_count(1)
    expect(page.locator("#sweep-note")).to_be_empty()


def test_a_sweep_shows_its_progress_and_its_own_stop_keeps_the_last_one(page, marked_up):
    visit(page, marked_up.url)
    page.get_by_label("Answer length").fill("16")
    sweep(page)
    before = measured(page), page.locator("#lanes").inner_text()
    bar = page.get_by_role("progressbar", name="Sweep")
    for prompt in page.locator("#prompt").input_value(), "Another":
        page.locator("#prompt").fill(prompt)
        hold_run(page, 6)
        page.get_by_role("button", name="Sweep K").click()
        until_held(page)
        expect(page.locator("#sweep-note")).to_have_text("Run 6 of 10: K = 3")
        assert 0.5 <= bar.evaluate("it => it.position") < 0.6
        expect(page.get_by_role("button", name="Compare")).to_be_disabled()
        page.get_by_role("button", name="Stop sweep").click()
        expect(page.locator("#sweep-note")).to_contain_text("Sweep stopped.")
        expect(bar).to_be_hidden()
        assert (measured(page), page.locator("#lanes").inner_text()) == before
        expect(page.locator("#speedups-about")).to_contain_text("Add type hints")


def test_a_sweep_that_is_refused_says_why(page, marked_up):
    visit(page, marked_up.url)
    page.locator("#prompt").fill("a" * 9000)
    sweep(page)
    expect(page.locator("#sweep-note")).to_contain_text(re.compile("Sweep failed.*context"))


def test_every_charts_values_can_be_read_by_keyboard_and_by_touch(page, marked_up):
    visit(page, marked_up.url)
    compare(page)
    expect(page.locator("#speedups .band")).to_have_count(17)
    page.get_by_label("Fixed K, this prompt").focus()
    for chart in CHARTS:
        frame, line = page.locator(f"#{chart} .frame"), page.locator(f"#{chart} .readout")
        for _ in range(4):
            if not frame.evaluate("it => it == document.activeElement"):
                page.keyboard.press("Tab")
        for key, at in ("Home", 0), ("ArrowRight", 1), ("End", -1), ("ArrowLeft", -2):
            page.keyboard.press(key)
            expect(line).to_contain_text(values(page, chart)[at].partition(":")[0] + ":")
        page.locator(f"#{chart} [data-value]").nth(2).tap()
        expect(line).to_contain_text(values(page, chart)[2].partition(":")[0] + ":")
    expect(page.locator("#positions .readout")).to_have_text("Position 3: 19 of 19 accepted (100%)")


def test_the_keyboard_keeps_its_place_in_a_chart_that_is_redrawn(page, marked_up):
    marked_up.http.post("/reset")
    visit(page, marked_up.url)
    page.locator("#arms .frame").focus()
    for key in "End", "ArrowUp":
        page.keyboard.press(key)
    expect(page.locator("#arms .readout")).to_contain_text("n16-p0.9: not scored")
    marked_up.complete("a", max_tokens=32, ignore_eos=True)
    expect(page.locator("#arms .played").first).to_be_visible()
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#arms [data-picked]")).to_have_attribute("data-arm", "n11-p0.9")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_nothing_overflows_at_any_width(page, marked_up, scheme):
    page.set_viewport_size({"width": 320, "height": 740})
    page.emulate_media(color_scheme=scheme)
    visit(page, marked_up.url)
    assert overflowing(page) == []
    page.get_by_label("Answer length").fill("512" if scheme == "dark" else "16")
    compare(page, "unbroken" * 20)
    page.get_by_role("button", name="Code").click()
    for width in 320, 340, 360, 601, 761, 941, 1280:
        page.set_viewport_size({"width": width, "height": 740})
        page.evaluate("new Promise(requestAnimationFrame)")
        assert overflowing(page) == [], width
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.findall(r"\d+", paper)[0]) < 128) == (scheme == "dark")
