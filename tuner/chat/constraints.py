"""What the answer to a conversation must obey."""

from collections.abc import Iterator
from dataclasses import replace

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.structured.chat.values import Lead, Rendering
from spectune.runtime.structured.grammar.source import (
    ANY_TEXT,
    Either,
    Gbnf,
    Grammar,
    Rules,
    Schema,
    TextGrammar,
    Thoughts,
    TokenGrammar,
    literal,
)
from spectune.tuner.chat.conversation import Conversation


def answer_grammar(
    conversation: Conversation, rendering: Rendering, vocabulary: LlamaVocabulary
) -> Grammar | None:
    """The request's own grammar binds the content, and the template's binds the calls."""
    asked, calls = conversation.grammar, rendering.calls
    is_single = conversation.named_tool is not None or conversation.parallel_calls is False
    is_required = conversation.tool_choice == "required" or conversation.named_tool is not None
    if calls and (is_required or (asked and not calls.triggers)):
        calls = replace(calls, calls="one" if is_single else "at least one")
    elif calls and is_single:
        calls = replace(calls, calls="at most one")
    if calls and is_required:
        return calls
    content = rendering.framed or asked
    is_text = isinstance(asked, Schema) or (isinstance(asked, Gbnf) and not asked.names_tokens)
    lead = rendering.lead or Lead()
    if is_text and isinstance(content, TextGrammar) and lead != Lead():
        content = _after_lead(content, lead, vocabulary)
    return Either(calls, content) if calls and content else calls or content


def with_thoughts(
    grammar: Grammar | None,
    rendering: Rendering,
    budget: int,
    message: tuple[int, ...],
    vocabulary: LlamaVocabulary,
) -> Grammar | None:
    """Thoughts matter to a budget, and to a grammar whose trigger may be mentioned in one."""
    is_lazy = isinstance(grammar, TokenGrammar) and grammar.triggers
    if not (tags := rendering.tags) or not tags.opening or not (budget >= 0 or is_lazy):
        return grammar
    opening, *closings = (
        tuple(vocabulary.tokenize(each, add_special=False))
        for each in (tags.opening, *tags.closings)
    )
    most = budget if budget >= 0 else None
    return Thoughts(opening, tuple(closings), rendering.read, most, message + closings[0], grammar)


def _after_lead(answer: TextGrammar, lead: Lead, vocabulary: LlamaVocabulary) -> Rules:
    """The thought is free, and `answer` binds what follows it."""
    content = " ".join([*_terminals(lead.heading, vocabulary), "@answer"])
    if not lead.closing:
        return Rules(f"start: {content}", {"answer": answer})
    first, *rest = _terminals(lead.closing, vocabulary)
    is_text = first.startswith('"')  # Then a lexeme must stop at the first place where it can.
    rules = [f"thought{'[lazy]' if is_text else ''}: {ANY_TEXT} {first}"]
    thought = rf'thought {" ".join(rest)} "\n"? "\n"?'
    if lead.opening:
        tags = [*_terminals(lead.opening, vocabulary)]
        if tags[0].startswith('"'):
            rules.append(f"opening[lazy]: {tags[0]}")
            tags[0] = "opening"
        thought = rf'("\n"? {" ".join(tags)} {thought})?'
    return Rules("\n".join([f"start: {thought} {content}", *rules]), {"answer": answer})


def _terminals(tag: str, vocabulary: LlamaVocabulary) -> Iterator[str]:
    """A control token has no text to llguidance, so it is named by its id."""
    tokens = vocabulary.tokenize(tag, add_special=False)
    for token in (each for each in tokens if not vocabulary.piece(each)):
        text, _, tag = tag.partition(vocabulary.special_piece(token).decode(errors="replace"))
        if text:
            yield literal(text)
        yield f"<[{token}]>"
    if tag:
        yield literal(tag)
