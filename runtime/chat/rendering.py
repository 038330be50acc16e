"""Makes a conversation's prompt, grammars and parser, out of one or more of llama.cpp's sessions.

One is enough for what llama-server does. A named tool, a schema, and a tool whose schema must be
loosened take more: the prompt comes from the request as it is, and the rest from a changed one.
"""

import json
import re
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from spectune.runtime.chat.follower import Alphabet
from spectune.runtime.chat.loosening import simpler, with_items
from spectune.runtime.chat.samples import CONTENT, QUESTION, Samples
from spectune.runtime.chat.shims import LlamaError, Session, Templates
from spectune.runtime.chat.values import Chat, Json, Lead, Rendering, Tags
from spectune.runtime.errors import RequestError
from spectune.runtime.grammar.source import TokenGrammar, Triggers

_MAX_CHARACTERS = 2**25
_ALL_CONTENT = re.compile(
    r"(Sequence\(|Epsilon, |Literal\([^()]*\), )*Tag\(content, Until\(\)\)(, End|\))*"
)
"""A parser that skips the generation prompt, and takes the rest as it is."""


class Renderer:
    def __init__(self, templates: Templates, alphabet: Alphabet) -> None:
        self._templates = templates
        self._alphabet = alphabet
        self._loosened: dict[str, list[str]] = {}

    def render(self, chat: Chat) -> tuple[Rendering, Session]:
        """Also gives the session whose parser reads the answer."""
        try:
            return self._render(replace(chat, messages=[*map(_readable, chat.messages)]))
        except LlamaError as error:
            cause = str(error).rpartition("Jinja Exception: ")[2]
            raise RequestError(f"The chat template refused these messages: {cause}") from error

    def _render(self, chat: Chat) -> tuple[Rendering, Session]:
        may_call = bool(chat.tools) and chat.tool_choice != "none"
        if may_call and chat.tool_choice == "required":
            chat = replace(chat, schema=None)
        free = replace(chat, schema=None)
        shown, reader = self._sessions(free)
        calls, framed, lead = self._grammar(reader), None, None
        if may_call and chat.tool_choice == "required":
            calls = self._at_once(free) or calls
        if chat.schema is not None or chat.has_grammar:
            lead = self._lead(reader, chat)
        if chat.schema is not None:
            if calls:
                calls = self._at_once(free) or self._grammar(
                    self._sessions(replace(free, tool_choice="required"))[1]
                )
            with suppress(LlamaError):  # A few templates show the model the schema.
                shown = self._session(chat)
            if (heading := Samples(self._session, chat, _tags(reader)).heading()) or not lead:
                framing = self._framing(chat, chat.schema)
                if framed := self._grammar(framing):
                    lead, reader = None, reader if calls else framing
                else:  # llama.cpp has no grammar for a schema in this format.
                    lead = self._lead(reader, chat, heading) or lead
        facts = reader.facts
        if len(prompt := shown.facts["prompt"]) > _MAX_CHARACTERS:
            raise RequestError(f"The chat template writes more than {_MAX_CHARACTERS} characters.")
        is_plain = not may_call and not facts["preserved"] and _is_all_content(reader)
        rendering = Rendering(
            prompt=prompt,
            read=self._alphabet.opening(facts["generation_prompt"]),
            calls=calls,
            framed=framed,
            lead=lead,
            tags=_tags(reader),
            markers=tuple(facts["preserved"]),
            stops=tuple(facts["stops"]),
            said=facts["said"],
            # No format's markers fit into the request's own grammar.
            needs_parser=not is_plain and not (chat.has_grammar and not lead),
            loosened=self._loosened,
        )
        return rendering, reader

    def _sessions(self, chat: Chat) -> tuple[Session, Session]:
        """The one for the prompt, and the one for the calls."""
        if not chat.tools or chat.tool_choice == "none":
            return (session := self._showing(chat)), session
        if chat.named_tool is None:
            with suppress(LlamaError):
                return (session := self._checked(chat)), session
        shown = self._showing(replace(chat, tool_choice="none"))
        tools = [e for e in chat.tools if chat.named_tool in (None, e["function"]["name"])]
        return shown, self._checked(replace(chat, tools=[self._usable(e, chat) for e in tools]))

    def _showing(self, chat: Chat) -> Session:
        """The model is shown each schema whole, unless the template itself fails on it."""
        if not chat.tools:
            return self._session(chat)
        with suppress(LlamaError):
            return self._session(chat)
        with suppress(LlamaError):
            return self._session(replace(chat, tools=with_items(list(chat.tools))))
        return self._session(replace(chat, tools=[self._usable(e, chat) for e in chat.tools]))

    def _at_once(self, chat: Chat) -> TokenGrammar | None:
        """A required call may follow any text. A lazy grammar that does not wait allows none."""
        session = self._sessions(replace(chat, tool_choice="auto"))[1]
        lazy, lead = self._grammar(session), self._lead(session, chat)
        if not (lazy and lazy.triggers and lead):
            return None
        pieces = (self._alphabet.pieces.tokens[each] for each in lazy.triggers.tokens)
        patterns = [*lazy.triggers.patterns, *(re.escape(each.decode()) for each in pieces)]
        if not Samples(self._session, chat, _tags(session)).opens_call_with(patterns):
            return None
        if not lead.closing:
            return replace(lazy, triggers=None)
        opening, closing = map(self._alphabet.opening, (lead.opening, lead.closing))
        if len(opening) > 1 or len(closing) != 1:
            return None
        # It may end anywhere outside a call, as a lazy grammar may. `calls` then forbids that.
        root = rf'!<[{closing[0]}]>* (<[{closing[0]}]> "\n"{{0,2}} the-calls)?'
        if opening:
            root = rf'"\n"? (<[{opening[0]}]> {root})? | the-calls'
        rules = re.sub(r"^root ::=", "the-calls ::=", lazy.text, flags=re.MULTILINE)
        return replace(lazy, text=f"root ::= {root}\n{rules}", triggers=None)

    def _usable(self, tool: Json, chat: Chat) -> Json:
        function = tool["function"]
        alone = replace(chat, messages=QUESTION, continues=False, adds_generation_prompt=True)
        own = function["parameters"]
        choices = [(own, list[str]()), *simpler(own)]
        for parameters, lost in ((v, lost) for e, lost in choices for v in (e, with_items(e))):
            changed = {**tool, "function": {**function, "parameters": parameters}}
            with suppress(LlamaError):
                self._checked(replace(alone, tools=[changed]))
                self._loosened[function["name"]] = lost
                return changed
        return tool

    def _framing(self, chat: Chat, schema: Json) -> Session:
        *choices, (last, lost) = (schema, list[str]()), *simpler(schema)
        for each, self._loosened[""] in choices:
            with suppress(LlamaError):
                return self._checked(replace(chat, schema=each or last, tool_choice="none"))
        self._loosened[""] = lost
        return self._checked(replace(chat, schema=last, tool_choice="none"))

    def _lead(self, session: Session, chat: Chat, heading: str = "") -> Lead | None:
        """Found by showing the parser sample answers. None if content needs markers."""

        def is_read(start: str) -> bool:
            with suppress(LlamaError):
                content = session.parse((start + heading + CONTENT).encode())["content"]
                said = session.facts["said"]["content"]
                return bool(content.removeprefix(said).strip() == CONTENT)
            return False

        if not chat.splits_thinking:
            session = self._session(
                replace(chat, schema=None, tool_choice="none", splits_thinking=True)
            )
        if tags := _tags(session):
            opening, closing = tags.opening.strip(), tags.closings[0].strip()
            prompt = session.facts["generation_prompt"]
            is_open = (opening and prompt.rstrip().endswith(opening)) or not is_read("")
            if is_open and is_read(f"Hm.{closing}"):
                return Lead("", closing, heading)
            may_open = opening and closing not in prompt and chat.splits_thinking
            if may_open and is_read("") and is_read(f"{tags.opening}Hm.{closing}"):
                return Lead(opening, closing, heading)
        return Lead(heading=heading) if is_read("") else None

    def _session(self, chat: Chat) -> Session:
        inputs = {each.name: getattr(chat, each.name) for each in fields(chat)}
        return Session(self._templates, inputs)

    def _checked(self, chat: Chat) -> Session:
        session = self._session(chat)
        if grammar := self._grammar(session):
            self._alphabet.model.grammar(grammar.text, grammar.triggers)
        return session

    def _grammar(self, session: Session) -> TokenGrammar | None:
        facts = session.facts
        if not facts["grammar"]:
            return None
        markers = tuple(facts["preserved"])
        if lazy := facts["triggers"]:
            triggers = Triggers(tuple(lazy["patterns"]), tuple(lazy["tokens"]))
            return TokenGrammar(facts["grammar"], triggers, markers=markers)
        read = self._alphabet.opening(facts["generation_prompt"])
        return TokenGrammar(facts["grammar"], None, read, markers)


def _tags(session: Session) -> Tags | None:
    closings = tuple(filter(None, session.facts["thinking_ends"]))
    return Tags(session.facts["thinking_start"], closings) if closings else None


def _is_all_content(session: Session) -> bool:
    if not (parser := session.parser()):
        return True
    with suppress(LlamaError):  # One of the literals that it skips may be the answer's.
        if _ALL_CONTENT.fullmatch(parser):
            return bool(session.parse(b"x")["content"] == session.facts["said"]["content"] + "x")
    return False


def _readable(message: Json) -> Json:
    """llama.cpp refuses a past call that was cut short, and so is not JSON."""
    if not (calls := message.get("tool_calls")):
        return message
    return {**message, "tool_calls": [{**c, "function": _whole(c["function"])} for c in calls]}


def _whole(function: Json) -> Json:
    arguments: Any = function.get("arguments") or {}
    try:
        json.loads(arguments if isinstance(arguments, str) else "{}")
    except ValueError:
        arguments = {"arguments": arguments}
    return {**function, "arguments": arguments}
