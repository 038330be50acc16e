"""A figure stays with its run, and neither other clients nor a slip of the hand spoil one."""

import pytest
from playwright.sync_api import expect

from support.daemon import Daemon, eventually
from support.page import compare, hold_run, sweep, until_held, values, visit


@pytest.fixture
def neighbour(tmp_path, tiny_model):
    """A daemon, and a function that starts another client's endless answer on it."""
    daemon = Daemon(tmp_path, "-m", tiny_model, "-md", tiny_model, "-t", 1, "-c", 65536)
    body = {"prompt": "a", "ignore_eos": True, "stream": True, "n_predict": -1}

    def start_answer():
        request = daemon.http.build_request("POST", "/completion", json=body)
        answer = daemon.http.send(request, stream=True)
        eventually(lambda: daemon.http.get("/status").json()["load"]["running"])
        return answer

    yield daemon, start_answer
    daemon.kill()


def run_lane(page, title):
    page.get_by_role("button", name=f"Run {title}").click()
    expect(page.locator("#compare")).to_have_text("Compare")


def measured(page):
    return [each.partition("measured speed-up")[2] for each in values(page, "speedups")]


def test_a_run_beside_another_client_is_disturbed_and_is_not_compared(page, neighbour):
    daemon, start_answer = neighbour
    visit(page, daemon.url)
    page.get_by_label("Answer length").fill("16")
    answer = start_answer()
    compare(page)
    expect(page.locator(".cause [role=alert]")).to_contain_text(["run was disturbed"] * 3)
    expect(page.locator(".speed")).to_have_text(["– tokens/s"] * 3)  # noqa: RUF001
    expect(page.locator("#auto .answer")).not_to_be_empty()
    sweep(page)
    expect(page.locator("#sweep-note")).to_contain_text("Sweep failed. The run was disturbed")

    answer.close()
    eventually(lambda: not daemon.http.get("/status").json()["load"]["running"])
    run_lane(page, "Tuner")
    expect(page.locator("#auto .cause")).to_contain_text("Run the baseline")
    expect(page.locator(".badge, #speedups circle, .fastest:visible")).to_have_count(0)
    run_lane(page, "Baseline")
    expect(page.locator("#auto .badge")).to_be_visible()


def test_a_new_baseline_rescales_no_earlier_run(page, marked_up):
    def figures():
        legend = page.locator("#speedups .legend").inner_text()
        return measured(page), legend, page.locator(".badge b").all_inner_texts()

    visit(page, marked_up.url)
    page.get_by_label("Answer length").fill("16")
    sweep(page)
    before = figures()
    first_speed = page.locator("#baseline .speed > b").inner_text()
    run_lane(page, "Baseline")
    assert figures() == before
    for mode in "auto", "speculative":
        note = f"an earlier baseline, of {first_speed} tokens/s"
        expect(page.locator(f"#{mode} .cause")).to_contain_text(note)
    expect(page.locator(".fastest:visible")).to_have_count(0)

    page.get_by_label("Fixed draft length").fill("3")
    compare(page, page.locator("#prompt").input_value())
    assert measured(page)[4:] == before[0][4:]
    expect(page.locator("#lanes")).not_to_contain_text("earlier baseline")
    expect(page.locator("#sweep-note")).to_be_empty()


def test_the_lanes_name_their_question_once_the_form_has_another(page, marked_up):
    visit(page, marked_up.url)
    notice = page.locator("#earlier")
    compare(page, "<b id=asked>Hello")
    expect(notice).to_be_hidden()
    for change in (
        lambda: page.locator("#prompt").fill("Another"),
        lambda: page.get_by_role("button", name="Story").click(),
        lambda: page.get_by_label("Answer length").fill("16"),
    ):
        change()
        assert notice.is_visible()
        expect(notice).to_contain_text("“<b id=asked>Hello”, at up to 96 tokens")
        expect(page.get_by_label("Fixed K, earlier prompt")).to_be_checked()
        page.locator("#prompt").fill("<b id=asked>Hello")
        page.get_by_label("Answer length").fill("96")
        expect(notice).to_be_hidden()
    compare(page, "Another")
    expect(notice).to_be_hidden()


def double_click(page, button):
    page.locator(button).dblclick()


def hold_enter(page, button):
    page.locator(button).focus()
    page.keyboard.down("Enter")
    page.keyboard.down("Enter")
    page.keyboard.up("Enter")


def press_the_shortcut_twice(page, _):
    page.locator("#prompt").press("Control+Enter")
    page.locator("#prompt").press("Control+Enter")


@pytest.mark.parametrize(
    ("slip", "button"),
    [
        (double_click, "#compare"),
        (double_click, "#sweep"),
        (hold_enter, "#compare"),
        (press_the_shortcut_twice, "#compare"),
    ],
)
def test_a_doubled_press_does_not_stop_the_run(page, marked_up, slip, button):
    visit(page, marked_up.url)
    page.get_by_label("Answer length").fill("16")
    hold_run(page, 1)
    slip(page, button)
    assert page.locator(button).inner_text().startswith("Stop")
    until_held(page)
    page.evaluate("releaseRun()")
    expect(page.locator(".badge")).to_have_count(2)


def test_a_reload_keeps_the_prompt_its_settings_and_what_was_typed_before(page, marked_up):
    visit(page, marked_up.url)
    prompt = page.locator("#prompt")
    prompt.fill("first")
    page.get_by_role("button", name="Story").click()
    story = prompt.input_value()
    page.reload()
    assert prompt.input_value() == story
    expect(page.locator("#examples [aria-pressed=true]")).to_have_text("Story")

    prompt.fill("second\n日本語")
    page.get_by_label("Answer length").fill("32")
    page.get_by_label("Fixed draft length").fill("7")
    page.reload()
    assert prompt.input_value() == "second\n日本語"
    expect(page.locator("#k-shown, #limit-shown")).to_have_text(["7", "32"])
    page.get_by_role("button", name="Yours").click()
    assert prompt.input_value() == "first"


def test_the_page_works_in_a_browser_that_blocks_site_data(page, marked_up):
    page.add_init_script(
        "Object.defineProperty(window, 'sessionStorage', { get() { throw new Error('no') } })"
    )
    visit(page, marked_up.url)
    compare(page)
    expect(page.locator(".badge")).to_have_count(2)
