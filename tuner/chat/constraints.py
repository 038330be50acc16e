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
    """Combines the request's grammar for the content with the template's for the tool calls."""
    requested = conversation.grammar
    calls = rendering.calls
    is_single = conversation.named_tool is not None or conversation.parallel_calls is False
    is_required = conversation.tool_choice == "required" or conversation.named_tool is not None
    if calls and (is_required or (requested and not calls.triggers)):
        calls = replace(calls, calls="one" if is_single else "at least one")
    elif calls and is_single:
        calls = replace(calls, calls="at most one")
    if calls and is_required:
        return calls

    content = rendering.framed or requested
    is_text_gbnf = isinstance(requested, Gbnf) and not requested.names_tokens
    is_text = isinstance(requested, Schema) or is_text_gbnf
    lead = rendering.lead or Lead()
    if is_text and isinstance(content, TextGrammar) and lead != Lead():
        content = _after_lead(content, lead, vocabulary)
    if calls and content:
        return Either(calls, content)
    return calls or content


def with_thoughts(
    grammar: Grammar | None,
    rendering: Rendering,
    budget: int,
    message: tuple[int, ...],
    vocabulary: LlamaVocabulary,
) -> Grammar | None:
    """Thoughts matter to a budget, and to a grammar whose trigger may be mentioned in one."""
    is_lazy = isinstance(grammar, TokenGrammar) and grammar.triggers
    has_budget = budget >= 0
    tags = rendering.tags
    if not tags or not tags.opening or not (has_budget or is_lazy):
        return grammar
    opening = tuple(vocabulary.tokenize(tags.opening, add_special=False))
    closings = tuple(tuple(vocabulary.tokenize(tag, add_special=False)) for tag in tags.closings)
    return Thoughts(
        opening=opening,
        closings=closings,
        read=rendering.read,
        budget=budget if has_budget else None,
        ending=message + closings[0],
        grammar=grammar,
    )


def _after_lead(answer: TextGrammar, lead: Lead, vocabulary: LlamaVocabulary) -> Rules:
    """Returns rules that leave the thought free, and bind what follows it to `answer`."""
    content = " ".join([*_terminals(lead.heading, vocabulary), "@answer"])
    if not lead.closing:
        return Rules(f"start: {content}", {"answer": answer})
    first, *rest = _terminals(lead.closing, vocabulary)
    is_text = first.startswith('"')  # Then a lexeme must stop at the first place where it can.
    head = "thought[lazy]" if is_text else "thought"
    rules = [f"{head}: {ANY_TEXT} {first}"]
    thought = rf'thought {" ".join(rest)} "\n"? "\n"?'
    if lead.opening:
        tags = [*_terminals(lead.opening, vocabulary)]
        if tags[0].startswith('"'):
            rules.append(f"opening[lazy]: {tags[0]}")
            tags[0] = "opening"
        thought = rf'("\n"? {" ".join(tags)} {thought})?'
    return Rules("\n".join([f"start: {thought} {content}", *rules]), {"answer": answer})


def _terminals(tag: str, vocabulary: LlamaVocabulary) -> Iterator[str]:
    """Yields a tag's Lark terminals. A control token has no text to llguidance, so goes by id."""
    for token in vocabulary.tokenize(tag, add_special=False):
        if vocabulary.piece(token):
            continue
        control_text = vocabulary.special_piece(token).decode(errors="replace")
        text, _, tag = tag.partition(control_text)
        if text:
            yield literal(text)
        yield f"<[{token}]>"
    if tag:
        yield literal(tag)
