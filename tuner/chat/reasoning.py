"""Tells a model's thinking from its answer."""

from dataclasses import dataclass

from spectune.runtime.grammar.source import ANY_TEXT, Grammar, Rules, literal
from spectune.tuner.chat.parts import Content, Thought, unambiguous


@dataclass(frozen=True, slots=True)
class Tags:
    opening: str
    closing: str


KNOWN_TAGS = (
    Tags("<think>", "</think>"),
    Tags("<seed:think>", "</seed:think>"),
    Tags("[THINK]", "[/THINK]"),
)


def tags_of(template: str) -> Tags | None:
    return next((tags for tags in KNOWN_TAGS if tags.closing in template), None)


@dataclass(frozen=True, slots=True)
class Thinking:
    """An answer that may begin with a thought, or whose prompt has begun one."""

    tags: Tags
    is_open: bool
    has_text: bool = False
    """Whether the prompt holds some of the thought's words."""

    def before(self, answer: Grammar) -> Rules:
        """The thought is free, and `answer` binds what follows it."""
        thought = r'thought "\n"? "\n"?'
        rules = [
            f"start: {thought if self.is_open else f'(opening {thought})?'} @answer",
            f"opening[lazy]: {literal(self.tags.opening)}",
            f"thought[lazy]: {ANY_TEXT} {literal(self.tags.closing)}",
        ]
        return Rules("\n".join(rules), {"answer": answer})


@dataclass(frozen=True, slots=True)
class Start:
    """The start of an answer, which the request supplies."""

    text: str
    """What it adds to the prompt."""
    thought: str
    content: str
    thinking: Thinking | None = None
    """What may follow."""


def continued(prompt: str, tags: Tags, thought: str, content: str) -> Start:
    """How an answer that begins so follows the prompt.

    A template ends its prompt before a thought, inside one, or after an empty one.
    """
    is_done = bool(content)
    if content.lstrip().startswith(tags.opening):
        thought, closing, content = content.partition(tags.opening)[2].partition(tags.closing)
        thought, content, is_done = thought.lstrip() or "\n", content.lstrip(), bool(closing)
    if prompt.rstrip().endswith(tags.closing):
        return Start(content, "", content)
    is_open = prompt.rstrip().endswith(tags.opening)
    opening = f"{tags.opening}\n" if thought and not is_open else ""
    is_open, thought = is_open or bool(opening), thought.lstrip()
    if not is_done:
        return Start(opening + thought, thought, "", Thinking(tags, is_open, bool(thought)))
    ending = f"{thought.strip()}\n{tags.closing}\n\n" if is_open else ""
    return Start(opening + ending + content, thought.strip(), content)


class ReasoningParser:
    """Drops the tags and the white space around them, or else passes the thought on verbatim."""

    def __init__(self, thinking: Thinking, is_verbatim: bool) -> None:
        self._tags = thinking.tags
        self._is_verbatim = is_verbatim
        self._read = self._inside if thinking.is_open else self._before
        self._held = ""
        self._trims = thinking.is_open and not thinking.has_text

    def feed(self, text: str) -> list[Thought | Content]:
        held, self._held = self._held, ""
        return [part for part in self._read(held + text) if part.text]

    def flush(self) -> list[Thought | Content]:
        held, self._held = self._held, ""
        part = Thought(held.rstrip()) if self._read == self._inside else Content(held)
        return [part] if part.text else []

    def _before(self, text: str) -> list[Thought | Content]:
        start, opening = text.lstrip(), self._tags.opening
        if start.startswith(opening):
            self._read, self._trims = self._inside, True
            lead, _, rest = text.partition(opening)
            return [Thought(lead + opening if self._is_verbatim else ""), *self._inside(rest)]
        if opening.startswith(start):
            self._held = text
            return []
        self._read = self._after
        return self._after(text)

    def _inside(self, text: str) -> list[Thought | Content]:
        thought, closing, rest = self._trimmed(text).partition(self._tags.closing)
        if closing:
            self._read, self._trims = self._after, True
            thought = thought + closing if self._is_verbatim else thought.rstrip()
            return [Thought(thought), *self._after(rest)]
        safe = unambiguous(thought, (self._tags.closing,))
        self._held = thought[safe:]
        return [Thought(thought[:safe])]

    def _after(self, text: str) -> list[Thought | Content]:
        return [Content(self._trimmed(text))]

    def _trimmed(self, text: str) -> str:
        if self._trims and not (self._is_verbatim and self._read == self._inside):
            text = text.lstrip()
            self._trims = not text
        return text
