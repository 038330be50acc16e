"""The lanes say why one setting won, and each figure has one name and one value."""

# ruff: noqa: RUF001

import json
import re

import pytest
from playwright.sync_api import expect

from support.page import (
    MODES,
    compare,
    hold_run,
    ratios,
    start_comparing,
    sweep,
    until_held,
    values,
    visit,
)

BASELINE = {"draft": 0, "draft_prefill": 0, "verify": 10, "rest": 1, "tokensPerPass": 1}
DRAFTED = {"passes": 10, "proposed": 40, "accepted": 20, "tokensPerPass": 3, "mainDrafter": "mtp"}
NOTHING = {"proposed": 0, "accepted": 0, "tokensPerPass": 1, "mainDrafter": None}
CAUSES = [
    ({"draft": 11}, "Faster, because drafts were accepted, most from “mtp”"),
    ({"draft": 22}, "Level, because drafting saved about what it cost"),
    ({"draft": 40, "verify": 20}, "Slower, because drafting took too long"),
    ({"draft": 10, "verify": 40}, "Slower, because verifying a draft is costly on this machine"),
    ({"draft": 40, "draft_prefill": 30}, "Slower, because the drafter first spent 300 ms on"),
    ({"rest": 40}, "Slower, because of the work between passes"),
    ({"draft": 9, "accepted": 4, "tokensPerPass": 1.4}, "Slower, because only 10% of the draft"),
    (NOTHING, "Level, because nothing was drafted"),
    (NOTHING | {"draft": 3}, "Slower, because the drafters took time but nothing was drafted"),
    (NOTHING | {"verify": 20}, "Slower, because the machine’s own speed varied"),
    (NOTHING | {"verify": 5}, "Faster, mostly because the machine’s own speed varied"),
]


def milliseconds(text):
    number, _, unit = text.partition(" ")
    return 0 if text == "none" else float(number) * {"µs": 1e-3, "ms": 1, "s": 1e3}[unit]


def recorded_results(page):
    results = {}

    def record(route):
        response = route.fetch()
        done = json.loads(response.text().split("data: ")[-1])
        results[done["mode"]] = done
        route.fulfill(response=response)

    page.route("**/generate/stream", record)
    return results


def test_each_lane_splits_its_time_and_names_the_cause(page, marked_up):
    visit(page, marked_up.url)
    results = recorded_results(page)
    compare(page)
    for mode in MODES:
        lane, result = page.locator(f"#{mode}"), results[mode]
        tokens, widths = result["tokens_generated"] - 1, {}
        for part in "draft", "verify", "rest":
            shown = milliseconds(lane.locator(f"[data-part={part}] dd").inner_text())
            expected = result["time_split_ms"][part] / tokens
            assert shown == pytest.approx(expected, rel=0.05, abs=0.001)
            widths[part] = lane.locator(f".stack .{part}").bounding_box()["width"]
        share = result["time_split_ms"]["verify"] / sum(result["time_split_ms"][p] for p in widths)
        assert widths["verify"] == pytest.approx(share * sum(widths.values()), abs=1)
        gain = tokens / (result["target_calls"] - 1)
        shown = float(lane.locator(".gain b").inner_text())
        assert shown == pytest.approx(gain, abs=0.006)
    for mode in MODES[1:]:
        sentence = page.locator(f"#{mode} .cause").inner_text()
        verdict, gain, cost = re.match(
            r"(\w+), (?:mostly )?because .+: a pass gave (\S+) tokens and took (\S+) times",
            sentence,
        ).groups()
        speedup = float(page.locator(f"#{mode} .badge b").inner_text().removesuffix("×"))
        assert float(gain) / float(cost) == pytest.approx(
            speedup, rel=0.01 / float(cost) + 0.01, abs=0.02
        )
        assert verdict in ("Level", "Faster" if speedup > 1 else "Slower")
    speeds = {mode: float(page.locator(f"#{mode} .speed > b").inner_text()) for mode in MODES}
    winner = page.locator(".lane:has(.fastest:visible)").get_attribute("id")
    assert speeds[winner] == max(speeds.values())


def test_the_sentence_names_what_added_the_most_time(page, marked_up):
    visit(page, marked_up.url)
    sentences = page.evaluate(
        """async ([runs, baseline]) => {
            const { cause } = await import("./page/cause.js");
            return runs.map((run) => cause(run, baseline));
        }""",
        [[BASELINE | DRAFTED | run for run, _ in CAUSES], BASELINE],
    )
    for sentence, (_, opening) in zip(sentences, CAUSES, strict=True):
        assert sentence.startswith(opening)
    assert sentences[0].endswith("3.00 tokens and took 2.00 times as long as the baseline’s.")


def test_a_lane_says_where_it_trails_the_winner(page, marked_up):
    visit(page, marked_up.url)
    sentence = page.evaluate("""async () => {
        const { behind } = await import("./page/cause.js");
        const run = (draft, verify) => ({ tokenSeconds: (p) => ({ draft, verify, rest: 0 })[p] });
        return behind(run(0.02, 0.03), run(0.005, 0.025), "Tuner");
    }""")
    assert sentence == "It trails “Tuner” most in drafting: 20.0 ms against 5.0 ms."


def test_each_figure_has_one_name_one_value_and_a_meaning(page, marked_up):
    visit(page, marked_up.url)
    page.get_by_label("Answer length").fill("32")
    sweep(page)
    compare(page, page.locator("#prompt").input_value())
    status = marked_up.http.get("/status").json()
    expect(page.locator("#figures")).to_contain_text(f"{status['speed']['speedup']:.2f}×")
    meanings = page.locator(".meanings div").evaluate_all(
        "all => Object.fromEntries(all.map(it => [...it.children].map(e => e.textContent)))"
    )
    assert meanings["α (alpha)"].startswith("The chance that a draft token is accepted")
    assert "α is the chance" in page.locator("figure:has(#positions)").inner_text()

    titles = page.locator("[title]").evaluate_all("all => all.map(it => it.title)")
    assert not ratios(" ".join(titles)), "no figure hides in a tooltip"
    texts = [page.locator("main").inner_text(), *values(page, "speedups"), *values(page, "arms")]
    text = " ".join(" ".join(texts).lower().split())
    names = "|".join(re.escape(each.lower()) for each in meanings)
    assert re.findall(rf"(?:{names}) ?(\d+\.\d\d×)", text) == ratios(text)
    assert len(ratios(page.locator("#figures").inner_text())) == 1
    assert "classic" not in page.locator("#lanes").inner_html()

    fixed, tuner = (page.locator(f"#{e} .badge b").inner_text() for e in ("speculative", "auto"))
    assert values(page, "speedups")[4].endswith(f"measured speed-up {fixed}")
    expect(page.locator("#speedups .legend")).to_contain_text(f"measured speed-up {tuner}")
    (alpha,) = set(re.findall(r"α = (\d\.\d\d)", text))
    assert alpha == "1.00", "it drafts for itself"
    classic = 5 / (4 * status["costs"]["draft"][0] + 1)
    expect(page.locator("#speedups .band").nth(4)).to_have_attribute(
        "data-value", re.compile(f"^K = 4: classic prediction {classic:.2f}×")
    )


def test_a_stopped_run_has_no_speed_and_nobody_wins(page, marked_up):
    visit(page, marked_up.url)
    compare(page)
    expect(page.locator(".fastest:visible")).to_have_count(1)
    hold_run(page, 3)
    start_comparing(page)
    until_held(page)
    expect(page.locator("#speculative mark").first).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#speculative .facts")).to_have_text("Stopped.")
    expect(page.locator("#speculative .speed")).to_have_text("– tokens/s")
    expect(page.locator("#speculative :is(.badge, .stack), .fastest:visible")).to_have_count(0)
    expect(page.locator("#auto .badge")).to_be_visible()


def test_an_answer_of_one_token_is_not_timed(page, marked_up):
    visit(page, marked_up.url)
    page.get_by_label("Answer length").evaluate("it => { it.min = 1; it.value = 1 }")
    compare(page)
    expect(page.get_by_text("too short to time")).to_have_count(3)
    expect(page.locator(".badge, .fastest:visible")).to_have_count(0)
    assert not re.search("NaN|Infinity|undefined", page.content())


def test_choosing_an_example_keeps_what_was_typed(page, marked_up):
    def choose(name):
        page.locator("#examples").get_by_role("button", name=name, exact=True).click()
        return prompt.input_value()

    visit(page, marked_up.url)
    prompt = page.get_by_label("Prompt", exact=True)
    story = choose("Story")
    expect(page.locator("#examples button")).to_have_count(4)
    prompt.fill("mine")
    assert choose("Story") == story
    prompt.fill(f"{story} In French.")
    assert choose("Yours") == "mine"
    prompt.fill("mine, improved")
    assert choose("Yours") == "mine, improved"
    assert choose("Yours 2") == f"{story} In French."
    assert (choose("Story"), choose("Yours")) == (story, "mine, improved")
    expect(page.locator("#examples [aria-pressed=true]")).to_have_text("Yours")
