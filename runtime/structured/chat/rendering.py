"""Makes a conversation's prompt, grammars and parser, out of one or more of llama.cpp's sessions.

The prompt comes from the request as it is. Where there are tools or a framed schema, the grammars
and the parser come from the same request with outlines in place of its schemas.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from spectune.runtime.errors import RequestError
from spectune.runtime.structured.chat.outlines import (
    NO_PARAMETERS,
    CallStyle,
    Outliner,
    has_hole,
    types_only,
    with_items,
)
from spectune.runtime.structured.chat.samples import CONTENT, QUESTION, Samples
from spectune.runtime.structured.chat.shims import Session, Templates
from spectune.runtime.structured.chat.values import Chat, Json, Lead, Rendering, Tags
from spectune.runtime.structured.grammar.alphabet import Alphabet
from spectune.runtime.structured.grammar.shims import LlamaError
from spectune.runtime.structured.grammar.source import Hole, TokenGrammar, Triggers

_MAX_CHARACTERS = 2**25
_ALL_CONTENT = re.compile(
    r"(Sequence\(|Epsilon, |Literal\([^()]*\), )*Tag\(content, Until\(\)\)(, End|\))*"
)
"""A parser that skips the generation prompt, and takes the rest as it is."""
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class _Bound(NamedTuple):
    """A session whose parser reads an answer, and the grammar that makes the answer readable."""

    reader: Session
    grammar: TokenGrammar | None


class Renderer:
    def __init__(self, templates: Templates, alphabet: Alphabet, style: CallStyle) -> None:
        self._templates = templates
        self._alphabet = alphabet
        self._style = style

    def render(self, chat: Chat) -> tuple[Rendering, Session]:
        """Returns the rendering, and the session whose parser reads the answer."""
        try:
            messages = [_with_readable_calls(message) for message in chat.messages]
            return self._render(replace(chat, messages=messages))
        except LlamaError as error:
            cause = str(error).rpartition("Jinja Exception: ")[2]
            raise RequestError(f"The chat template refused these messages: {cause}") from error

    def _render(self, chat: Chat) -> tuple[Rendering, Session]:
        may_call = bool(chat.tools) and chat.tool_choice != "none"
        must_call = may_call and chat.tool_choice == "required"
        if must_call:
            chat = replace(chat, schema=None)
        without_schema = replace(chat, schema=None)
        prompt_session = self._prompt_session(without_schema)

        reader = prompt_session
        calls = None
        if may_call:
            reader, calls = self._bind_calls(without_schema)
        if must_call:
            calls = self._immediate_calls(without_schema) or calls

        framed = None
        lead = None
        if chat.schema is not None or chat.has_grammar:
            lead = self._lead(reader, chat)
        if chat.schema is not None:
            if calls:
                required = replace(without_schema, tool_choice="required")
                calls = self._immediate_calls(without_schema) or self._bind_calls(required).grammar
            with suppress(LlamaError):  # A few templates show the model the schema.
                prompt_session = self._session(replace(chat, tool_choice="none"))
            heading = Samples(self._session, chat, _thought_tags(reader)).heading()
            if heading or not lead:
                framing, framed = self._bind_answer(chat, chat.schema)
                if framed:
                    lead = None
                    if not calls:
                        reader = framing
                else:  # llama.cpp has no grammar for a schema in this format.
                    lead = self._lead(reader, chat, heading) or lead

        facts = reader.facts
        prompt = prompt_session.facts["prompt"]
        if len(prompt) > _MAX_CHARACTERS:
            raise RequestError(f"The chat template writes more than {_MAX_CHARACTERS} characters.")
        is_plain = not may_call and not facts["preserved"] and _is_all_content(reader)
        rendering = Rendering(
            prompt=prompt,
            read=self._alphabet.opening(facts["generation_prompt"]),
            calls=calls,
            framed=framed,
            lead=lead,
            tags=_thought_tags(reader),
            markers=tuple(facts["preserved"]),
            stops=tuple(facts["stops"]),
            said=facts["said"],
            # No format's markers fit into the request's own grammar.
            needs_parser=not is_plain and not (chat.has_grammar and not lead),
        )
        return rendering, reader

    def _prompt_session(self, chat: Chat) -> Session:
        """The model is shown each schema whole, unless the template itself fails on it."""
        if not chat.tools:
            return self._session(chat)
        chat = replace(chat, tool_choice="none")
        with suppress(LlamaError):
            return self._session(chat)
        with suppress(LlamaError):
            return self._session(replace(chat, tools=with_items(list(chat.tools))))
        usable_tools = [self._usable(tool, chat) for tool in chat.tools]
        return self._session(replace(chat, tools=usable_tools))

    def _bind_calls(self, chat: Chat) -> _Bound:
        by_name = {tool["function"]["name"]: tool for tool in chat.tools}
        tools = [tool for name, tool in by_name.items() if chat.named_tool in (None, name)]
        if self._style is not CallStyle.OTHER:
            with suppress(LlamaError):
                return self._outlined(replace(chat, tools=tools))
        with suppress(LlamaError):
            return self._checked(replace(chat, tools=tools))
        return self._checked(replace(chat, tools=[self._usable(tool, chat) for tool in tools]))

    def _outlined(self, chat: Chat) -> _Bound:
        outliner = Outliner(self._style)
        parser_tools = []
        grammar_tools = []
        for tool in chat.tools:
            for_parser, for_grammar = outliner.outlines(tool["function"]["parameters"])
            parser_tools.append(_with_parameters(tool, for_parser))
            grammar_tools.append(_with_parameters(tool, for_grammar))
        reader = self._session(replace(chat, tools=parser_tools))
        grammar_session = reader
        if grammar_tools != parser_tools:
            grammar_session = self._session(replace(chat, tools=grammar_tools))
        grammar = self._grammar(grammar_session)
        return _Bound(reader, self._with_holes(grammar, outliner, grammar_tools))

    def _bind_answer(self, chat: Chat, schema: Json) -> _Bound:
        outliner = Outliner(self._style)
        outline = outliner.constant_for(Hole(schema, "answer"))
        if not _can_have_holes(self._alphabet):
            outline = {"type": "object"}
        session = self._prompt_session(replace(chat, schema=outline))
        return _Bound(session, self._with_holes(self._grammar(session), outliner, []))

    def _with_holes(
        self, grammar: TokenGrammar | None, outliner: Outliner, tools: list[Json]
    ) -> TokenGrammar | None:
        if not grammar or not has_hole(grammar.text):
            return grammar
        text = outliner.with_holes(grammar.text, self._alphabet.control_bytes[0], tools)
        return replace(grammar, text=text, holes=tuple(outliner.holes))

    def _immediate_calls(self, chat: Chat) -> TokenGrammar | None:
        """Returns a grammar of calls that allows only a thought before them, if the format has one.

        llama.cpp lets a required call follow any text. A lazy grammar that does not wait for its
        trigger allows none.
        """
        session, lazy = self._bind_calls(replace(chat, tool_choice="auto"))
        lead = self._lead(session, chat)
        if not (lazy and lazy.triggers and lead):
            return None
        patterns = list(lazy.triggers.patterns)
        for token in lazy.triggers.tokens:
            patterns.append(re.escape(self._alphabet.pieces[token].decode()))
        if not Samples(self._session, chat, _thought_tags(session)).opens_call_with(patterns):
            return None
        if not lead.closing:
            return replace(lazy, triggers=None)
        opening = self._alphabet.opening(lead.opening)
        closing = self._alphabet.opening(lead.closing)
        if len(opening) > 1 or len(closing) != 1:
            return None
        # It may end anywhere outside a call, as a lazy grammar may. `calls` then forbids that.
        root = rf'!<[{closing[0]}]>* (<[{closing[0]}]> "\n"{{0,2}} the-calls)?'
        if opening:
            root = rf'"\n"? (<[{opening[0]}]> {root})? | the-calls'
        rules = re.sub(r"^root ::=", "the-calls ::=", lazy.text, flags=re.MULTILINE)
        return replace(lazy, text=f"root ::= {root}\n{rules}", triggers=None)

    def _usable(self, tool: Json, chat: Chat) -> Json:
        """Returns the tool with as much of its schema as the template and llama.cpp both take."""
        schema = tool["function"]["parameters"]
        alone = replace(chat, messages=QUESTION, continues=False, adds_generation_prompt=True)
        for parameters in schema, with_items(schema), types_only(schema):
            changed = _with_parameters(tool, parameters)
            with suppress(LlamaError):
                self._checked(replace(alone, tools=[changed]))
                return changed
        return _with_parameters(tool, NO_PARAMETERS)

    def _lead(self, session: Session, chat: Chat, heading: str = "") -> Lead | None:
        """Finds what comes before the content, by showing the parser sample answers.

        Returns None if content needs markers.
        """

        def parses_after(start: str) -> bool:
            with suppress(LlamaError):
                content = session.parse((start + heading + CONTENT).encode())["content"]
                said = session.facts["said"]["content"]
                return bool(content.removeprefix(said).strip() == CONTENT)
            return False

        if not chat.splits_thinking:
            session = self._prompt_session(replace(chat, schema=None, splits_thinking=True))
        if tags := _thought_tags(session):
            opening = tags.opening.strip()
            closing = tags.closings[0].strip()
            prompt = session.facts["generation_prompt"]
            is_open = (opening and prompt.rstrip().endswith(opening)) or not parses_after("")
            if is_open and parses_after(f"Hm.{closing}"):
                return Lead("", closing, heading)
            may_open = opening and closing not in prompt and chat.splits_thinking
            if may_open and parses_after("") and parses_after(f"{tags.opening}Hm.{closing}"):
                return Lead(opening, closing, heading)
        return Lead(heading=heading) if parses_after("") else None

    def _session(self, chat: Chat) -> Session:
        return Session(self._templates, chat)

    def _checked(self, chat: Chat) -> _Bound:
        """Raises if llama.cpp cannot compile the grammar that it made."""
        session = self._session(chat)
        if grammar := self._grammar(session):
            self._alphabet.model.grammar(grammar.text, grammar.triggers)
        return _Bound(session, grammar)

    def _grammar(self, session: Session) -> TokenGrammar | None:
        facts = session.facts
        if not facts["grammar"]:
            return None
        markers = tuple(facts["preserved"])
        if lazy := facts["triggers"]:
            triggers = Triggers(tuple(lazy["patterns"]), tuple(lazy["tokens"]))
            return TokenGrammar(facts["grammar"], triggers, markers=markers)
        read = self._alphabet.opening(facts["generation_prompt"])
        return TokenGrammar(facts["grammar"], read=read, markers=markers)


def call_style(templates: Templates, alphabet: Alphabet) -> CallStyle:
    """Finds how a template writes arguments, from llama.cpp's grammars for sample schemas."""

    def grammar_for(parameters: Json) -> str:
        function = {"name": "sample", "description": "One.", "parameters": parameters}
        chat = Chat(QUESTION, [{"type": "function", "function": function}])
        with suppress(LlamaError):
            return str(Session(templates, chat).facts["grammar"])
        return ""

    def holding(key: str, value: Json) -> Json:
        return {"type": "object", "properties": {key: value}, "required": [key]}

    if not _can_have_holes(alphabet):
        return CallStyle.OTHER
    constant = Outliner(CallStyle.JSON).constant_for(Hole({}, "arguments"))
    gbnf = grammar_for(constant)
    if has_hole(gbnf):
        # Arguments that come before the tool's name could be any tool's.
        is_name_last = re.search(r"^(?:(?!sample).)* tool-0-schema .*sample", gbnf, re.MULTILINE)
        return CallStyle.OTHER if is_name_last else CallStyle.JSON
    if not has_hole(grammar_for(holding("outer", constant))):
        return CallStyle.OTHER
    nested_gbnf = grammar_for(holding("outer", holding("inner", constant)))
    is_json_inside = r'"\"inner\""' in nested_gbnf
    return CallStyle.TAGS if is_json_inside else CallStyle.NESTED_TAGS


def _can_have_holes(alphabet: Alphabet) -> bool:
    return len(alphabet.control_bytes) >= 2


def _with_parameters(tool: Json, parameters: Json) -> Json:
    return {**tool, "function": {**tool["function"], "parameters": parameters}}


def _thought_tags(session: Session) -> Tags | None:
    closings = tuple(filter(None, session.facts["thinking_ends"]))
    return Tags(session.facts["thinking_start"], closings) if closings else None


def _is_all_content(session: Session) -> bool:
    parser = session.parser()
    if not parser:
        return True
    with suppress(LlamaError):  # One of the literals that it skips may be the answer's.
        if _ALL_CONTENT.fullmatch(parser):
            return bool(session.parse(b"x")["content"] == session.facts["said"]["content"] + "x")
    return False


def _with_readable_calls(message: Json) -> Json:
    """llama.cpp refuses a past call that was cut short, or that has half of a character."""
    calls = message.get("tool_calls")
    if not calls:
        return message
    readable = [{**call, "function": _with_readable_arguments(call["function"])} for call in calls]
    return {**message, "tool_calls": readable}


def _with_readable_arguments(function: Json) -> Json:
    arguments: Any = function.get("arguments") or {}
    try:
        if isinstance(arguments, str):
            value = json.loads(arguments)
            if _SURROGATE.search(arguments):
                arguments = value
    except ValueError:
        arguments = {"arguments": arguments}
    return {**function, "arguments": arguments}
