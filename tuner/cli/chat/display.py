"""Shows an answer as it comes. Finished paragraphs scroll away, and only the last is redrawn."""

import re
from typing import Self

from markdown_it import MarkdownIt
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from spectune.tuner.cli.chat.session import Answer

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""A model could be led to write escape sequences, which a terminal would obey."""
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
"""rich's own parser would drop anything that looks like HTML."""
_THOUGHT_STYLE = "dim italic"


def printable(text: str) -> str:
    return _CONTROLS.sub("", text)


def summary(answer: Answer) -> str:
    """Returns the answer's speed, and what speculation gave."""
    timings = answer.timings
    if not timings:
        return "Stopped."
    facts = [f"{timings['predicted_n']} tokens at {timings['predicted_per_second']:.1f} a second"]
    if speedup := timings.get("speedup"):
        facts.append(f"{speedup:.2f}× the speed with no draft")
    facts.append(f"{timings.get('draft_n_accepted', 0)} came from drafts")
    waited_ms = timings["prompt_ms"] + timings.get("queue_ms", 0)
    facts.append(f"the first after {waited_ms / 1000:.2f} s")
    if answer.finish_reason == "length":
        facts.append("cut short by -n or -c")
    return " · ".join(facts)


class AnswerDisplay:
    def __init__(self, console: Console, answer: Answer) -> None:
        self._console = console
        self._answer = answer
        self._shown_thought = 0
        self._shown_text = 0
        """So many characters of each have been printed for good."""
        self._live = Live(
            console=console, transient=True, refresh_per_second=10, get_renderable=self._unfinished
        )

    def __enter__(self) -> Self:
        self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        self._print_thought(len(self._answer.thought))
        self._print_text(len(self._answer.text))

    def update(self) -> None:
        answer = self._answer
        whole_lines = answer.thought.rfind("\n") + 1
        self._print_thought(len(answer.thought) if answer.text else whole_lines)
        self._print_text(self._shown_text + _last_block_start(answer.text[self._shown_text :]))

    def _print_thought(self, end: int) -> None:
        thought = self._answer.thought[self._shown_thought : end]
        if not thought:
            return
        if not self._shown_thought:
            self._console.print("Thinking", style="dim bold")
        self._shown_thought = end
        self._console.print(Text(printable(thought).removesuffix("\n"), _THOUGHT_STYLE))

    def _print_text(self, end: int) -> None:
        text = self._answer.text[self._shown_text : end]
        is_first = not (self._shown_text or self._shown_thought)
        self._shown_text = end
        if text.strip():
            if not is_first:
                self._console.print()
            self._console.print(_markdown(text))

    def _unfinished(self) -> RenderableType:
        """Returns as much of the end as the screen holds. What scrolls off cannot be redrawn."""
        answer = self._answer
        rest: RenderableType
        if answer.text:
            rest = _markdown(answer.text[self._shown_text :])
        elif answer.thought:
            rest = Text(printable(answer.thought[self._shown_thought :]), _THOUGHT_STYLE)
        else:
            return Spinner("dots")
        lines = self._console.render_lines(rest, pad=False)
        return SegmentLines(lines[2 - max(3, self._console.height) :], new_lines=True)


def _markdown(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)
    markdown.parsed = _PARSER.parse(printable(text))
    return markdown


def _last_block_start(text: str) -> int:
    """Returns where the last block begins, judged by whole lines: "1" may yet become "1. "."""
    lines = text.replace("\r", " ").split("\n")[:-1]
    blocks = [token for token in _PARSER.parse("\n".join(lines)) if not token.level and token.map]
    if not blocks or not blocks[-1].map:
        return 0
    return sum(len(line) + 1 for line in lines[: blocks[-1].map[0]])
