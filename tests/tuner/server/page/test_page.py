"""The page, in a real Chromium, on real daemons. `test_page_*.py` go into its parts."""

import re

import pytest
from playwright.sync_api import expect

from support.page import compare, visit

KEY = "a-key-for-the-page"


def shown_text(page, mode):
    return page.locator(f"#{mode} .answer").evaluate(
        "answer => [...answer.childNodes].filter(n => n.nodeName != 'DEL')"
        ".map(n => n.textContent).join('')"
    )


def test_a_comparison_fills_the_lanes_and_the_charts(page, marked_up):
    visit(page, marked_up.url)
    compare(page)
    body = {"prompt": "Hello", "max_new_tokens": 96, "K": 4}
    result = marked_up.post("/generate", mode="speculative", **body)
    for mode in "baseline", "auto", "speculative":
        assert shown_text(page, mode) == result["text"]
    expect(page.locator("#speculative mark")).to_have_count(
        sum(each["accepted"] for each in result["rounds"])
    )
    expect(page.locator("#baseline mark")).to_have_count(0)
    expect(page.locator("#speculative .columns span")).to_have_count(result["target_calls"])
    expect(page.get_by_text("same text")).to_have_count(2)
    expect(page.locator("#positions rect")).to_have_count(4)
    expect(page.locator("#lengths rect")).to_have_count(5)
    expect(page.locator("#speedups circle")).to_have_count(1)
    expect(page.locator("#speedups .legend")).to_contain_text("classic prediction")
    expect(page.locator("#costs rect")).to_have_count(17)
    expect(page.locator("#arms td")).to_have_count(8 * 6)
    expect(page.locator("#drafters")).to_contain_text("suffix")
    assert "NaN" not in page.content()


def test_html_in_a_prompt_an_answer_or_a_name_stays_text(page, marked_up):
    prompt = "</textarea><b id=asked>bold</b><script>document.title = 'ran'</script>"
    visit(page, marked_up.url)
    page.get_by_label("Show rejected tokens").check()
    compare(page, prompt)
    expect(page.locator("#prompt")).to_have_value(prompt)
    for place in "#baseline .answer", "#auto .answer", "#speculative .answer":
        expect(page.locator(place)).to_contain_text("</b>&amp;<img/src=x>")
    expect(page.locator("#models")).to_contain_text("<i id=named>")
    expect(page.locator("#asked, #said, #named, main img, main script")).to_have_count(0)
    assert page.title() == "spectune"


def test_nothing_is_asked_of_another_origin_and_nothing_is_missing(page, marked_up):
    asked, statuses = [], set()
    page.on("request", lambda request: asked.append(request.url))
    page.on("response", lambda response: statuses.add(response.status))
    visit(page, marked_up.url)
    compare(page)
    assert f"{marked_up.url}/generate/stream" in asked
    assert all(url.startswith(f"{marked_up.url}/") for url in asked)
    assert statuses == {200}


def test_the_page_works_behind_a_proxys_prefix(page, marked_up):
    def proxy(route):
        if "/tools/llm/" not in route.request.url:
            return route.abort()
        return route.fulfill(response=route.fetch(url=route.request.url.replace("/tools/llm", "")))

    page.route("**/*", proxy)
    visit(page, f"{marked_up.url}/tools/llm/")
    compare(page)
    expect(page.get_by_text("same text")).to_have_count(2)


def test_the_keyboard_runs_freezes_and_resets(page, marked_up):
    visit(page, marked_up.url)
    page.locator("#prompt").press("Control+Enter")
    expect(page.get_by_text("same text")).to_have_count(2)
    page.locator("#freeze").press("Enter")
    expect(page.locator("#state")).to_have_text("Frozen")
    assert marked_up.http.get("/status").json()["is_frozen"]
    page.keyboard.press("Enter")
    expect(page.locator("#events li").first).to_contain_text("Unfrozen")

    for key in "Tab", "Enter", "Enter":
        page.keyboard.press(key)
    expect(page.locator("#reset-dialog")).to_be_hidden()
    assert marked_up.http.get("/status").json()["speed"], "the safe answer comes first"
    for key in "Enter", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.locator("#events li").first).to_contain_text("everything forgotten")
    expect(page.locator("#costs")).to_contain_text("not been timed")


def test_the_map_shows_the_leader_and_the_quarantined(page, marked_up):
    marked_up.complete("a", max_tokens=600, ignore_eos=True)
    greedy = marked_up.http.get("/status").json()["regimes"]["greedy"]
    visit(page, marked_up.url)
    held = page.locator(".arm.held").evaluate_all("cells => cells.map(cell => cell.dataset.arm)")
    assert set(held) == {arm["name"] for arm in greedy["arms"] if arm["is_quarantined"]}
    expect(page.locator(".arm.leader")).to_have_attribute("data-arm", greedy["leader"])
    expect(page.locator("#arms tr:nth-of-type(4) td:nth-of-type(6)")).to_have_attribute(
        "data-arm", "n7-p0.5"
    )


def test_a_drafter_that_the_page_does_not_know_has_a_colour_and_no_description(page, marked_up):
    def rename(route):
        response = route.fetch()
        route.fulfill(response=response, body=response.text().replace('"model"', '"card"'))

    def colour(selector):
        return page.locator(selector).first.evaluate("it => getComputedStyle(it).backgroundColor")

    page.route(re.compile("/(status|generate/stream)$"), rename)
    visit(page, marked_up.url)
    compare(page)
    expect(page.locator("#drafters .other-drafter th")).to_have_text("card")
    expect(page.locator("#speculative mark").first).to_have_attribute("title", "Drafted by card")
    expect(page.locator("#drafters .card, #marks .card, .lane .card")).to_have_count(0)
    own = colour("#drafters .other-drafter .swatch")
    assert own == colour("#marks .other-drafter") == colour("#speculative .columns .other-drafter")
    assert own not in ("rgba(0, 0, 0, 0)", colour("#marks .suffix"), colour("#marks .target"))


def test_a_refused_prompt_is_explained_in_its_lane(page, marked_up):
    visit(page, marked_up.url)
    compare(page, "a" * 9000)
    expect(page.locator("#baseline [role=alert]")).to_contain_text("context")


def test_the_charts_arithmetic_matches_a_worked_example(page, marked_up):
    visit(page, marked_up.url)
    found = page.evaluate("""async () => {
        const theory = await import("./page/theory.js");
        const rounds = [[0, 0], [2, 0], [2, 1], [2, 2], [1, 1]];
        const positions = theory.positionsOf(
            rounds.map(([proposed, accepted]) => ({ proposed, accepted })), 2);
        const costs = { verify: [1, 1, 1.5], draft: [0.125] };
        return [positions, theory.acceptance(positions), theory.lengthShares(positions),
            theory.geometricShares(positions, 0.5), theory.classicSpeedup(0.5, 2, costs),
            theory.machineSpeedup(0.5, 2, costs), theory.classicSpeedup(1, 2, costs)];
    }""")
    positions, alpha, lengths, geometric, *speedups = found
    assert positions == [{"reached": 4, "accepted": 3}, {"reached": 2, "accepted": 1}]
    assert (alpha, lengths) == (4 / 6, [0.25, 0.5, 0.25])
    assert geometric == pytest.approx([1 / 2, 1 / 3, 1 / 6])
    assert speedups == [1.4, 1, 2.4]


def test_the_page_asks_for_the_key_until_it_is_right(page, serve, tiny_model):
    daemon = serve("-m", tiny_model, "-t", 1, "--api-key", KEY)
    page.goto(daemon.url)
    field, refused = page.get_by_label("API key", exact=True), page.get_by_text("was refused")
    expect(field).to_be_focused()
    expect(refused).to_be_hidden()
    field.fill("wrong ключ")
    field.press("Enter")
    expect(refused).to_be_visible()
    field.fill(KEY)
    field.press("Enter")
    expect(page.locator("#state")).to_have_text("Live")
    visit(page, daemon.url)
    compare(page)
    expect(page.get_by_text("same text")).to_have_count(1)
    assert KEY not in page.url + daemon.log


def test_without_a_draft_model_the_page_offers_what_works(page, serve, small_model):
    daemon = serve("-m", small_model, "-t", 1)
    visit(page, daemon.url)
    for hidden in "#speculative", "#k", "#sweep":
        expect(page.locator(hidden)).to_be_hidden()
    compare(page, "Write the word 'apple' forty times.")
    expect(page.locator("#auto mark.suffix").first).to_be_visible()
    expect(page.locator("#positions rect").first).to_be_visible()
    expect(page.locator(".arm")).to_have_count(2)

    page.locator("#prompt").fill("word " * 3000)
    page.get_by_role("button", name="Compare").click()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#baseline .facts")).to_have_text("Stopped.")


def test_the_files_come_with_a_strict_policy_and_only_they_are_served(marked_up):
    index, script = marked_up.http.get("/"), marked_up.http.get("/page/main.js")
    policy = index.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    assert script.headers["content-type"] == "text/javascript; charset=utf-8"
    unchanged = {"If-None-Match": script.headers["etag"]}
    assert marked_up.http.get("/page/main.js", headers=unchanged).status_code == 304
    assert marked_up.http.get("/page/..%2Fcli.py").status_code == 404
