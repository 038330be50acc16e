"""What a reader does on the page, for the tests that drive it in a real Chromium."""

import re

from playwright.sync_api import expect

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
PATIENCE_MS = 120_000
MODES = "baseline", "auto", "speculative"

_HOLD = """([number, events]) => {
    const fetchFreely = window.fetch;
    window.fetch = async (route, options) => {
        const response = await fetchFreely(route, options);
        if (route !== "generate/stream" || --number) return response;
        const parts = (await response.text()).split(/(?<=\\n\\n)/);
        const bytes = (some) => new TextEncoder().encode(some.join(""));
        return new Response(new ReadableStream({
            start(stream) {
                stream.enqueue(bytes(parts.slice(0, events)));
                options.signal.onabort = () => stream.error(options.signal.reason);
                window.releaseRun = () => stream.enqueue(bytes(parts.slice(events)));
                window.isHolding = true;
            },
        }));
    };
    window.isHolding = false;
}"""

expect.set_options(timeout=PATIENCE_MS)


def visit(page, url):
    page.goto(url)
    expect(page.locator("#state")).to_have_text("Live")


def start_comparing(page, prompt="Hello"):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_role("button", name="Compare").click()


def compare(page, prompt="Hello"):
    start_comparing(page, prompt)
    expect(page.locator("#compare")).to_have_text("Compare")


def sweep(page):
    page.get_by_role("button", name="Sweep K").click()
    expect(page.locator("#sweep")).to_have_text("Sweep K")


def hold_run(page, number, events=7):
    """Makes the daemon's answer to that run, counted from 1, stop short as on a slow link."""
    page.evaluate(_HOLD, [number, events])


def until_held(page):
    page.wait_for_function("() => window.isHolding")


def values(page, chart):
    """What the chart reads out, at each place."""
    items = page.locator(f"#{chart} [data-value]")
    return items.evaluate_all("items => items.map(item => item.dataset.value)")


def ratios(text):
    return re.findall(r"\d+\.\d\d×", text)


def edit_status(page, edit):
    """Lets `edit` change each real status on its way to the page."""

    def handle(route):
        status = route.fetch().json()
        edit(status)
        route.fulfill(json=status)

    page.route("**/status", handle)


def overflowing(page):
    """Whatever sticks out of the window or its card, or needs scrolling sideways."""
    return page.evaluate("""() => [...document.querySelectorAll("html, body *")]
        .filter((it) => it.checkVisibility() && !it.closest("thead, legend, svg *"))
        .filter((it) => {
            const [box, card] = [it, it.parentElement?.closest(".card") ?? document.body]
                .map((each) => each.getBoundingClientRect());
            const isWide = it.clientWidth && it.scrollWidth > it.clientWidth + 1;
            return isWide || box.left < card.left - 0.5 || box.right > card.right + 0.5;
        })
        .map((it) => it.cloneNode().outerHTML)""")
