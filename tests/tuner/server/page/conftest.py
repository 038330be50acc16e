"""A browser, and a daemon that the page's tests share."""

import pytest
from playwright.sync_api import sync_playwright

from support import tiny
from support.daemon import Daemon
from support.page import FLAGS, PATIENCE_MS

MARKUP_WORDS = [f"<b/id=said>{number}</b>&amp;<img/src=x>" for number in range(2000)]


@pytest.fixture(scope="session")
def marked_up(tmp_path_factory):
    """A model that speaks HTML, has some in its long name, and drafts for itself."""
    folder = tmp_path_factory.mktemp("page")
    model = tiny.write_llama(folder / f"<i id=named>{'Long_Name' * 7}.gguf", words=MARKUP_WORDS)
    daemon = Daemon(folder, "-m", model, "-md", model, "-t", 1)
    yield daemon
    daemon.kill()


@pytest.fixture(scope="module")
def chromium(program):
    """Not for the whole session: while Playwright runs, no other test can start an event loop."""
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(chromium):
    """A tab that fails its test if a script throws or the policy is broken."""
    context = chromium.new_context(viewport={"width": 1280, "height": 900}, has_touch=True)
    tab, faults = context.new_page(), []
    tab.set_default_timeout(PATIENCE_MS)
    tab.on("pageerror", lambda error: faults.append(str(error)))
    tab.on("console", lambda said: said.type == "error" and faults.append(said.text))
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    context.close()
    assert [each for each in faults if not each.startswith("Failed to load resource")] == []
