"""Compiles grammars against one vocabulary, each in a process of its own."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

import structlog

from spectune.runtime.errors import RequestError
from spectune.runtime.grammar.constraint import GrammarConstraint
from spectune.runtime.grammar.either import EitherConstraint
from spectune.runtime.grammar.pieces import Pieces
from spectune.runtime.grammar.source import (
    SUBJECT,
    Either,
    Gbnf,
    Grammar,
    Schema,
    TextGrammar,
    Thoughts,
    TokenGrammar,
    check_limit,
    named_parts,
)
from spectune.runtime.grammar.stage import Staged
from spectune.runtime.grammar.thoughts import Thinking
from spectune.runtime.grammar.triggers import Waiting
from spectune.runtime.llama.vocabulary import LlamaVocabulary
from spectune.runtime.processes.channel import Limits, TooCostlyError
from spectune.runtime.processes.parent import Host
from spectune.runtime.request import Constraint

COMPILE_SECONDS = 2.0
COMPILE_SECONDS_PER_MIB = 8.0
"""CPU time, on top of the first. Generated schemas take about 4 s a MiB."""
MAX_SCHEMA_BYTES = 2**20
"""All of a request's schemas together. A coding agent's tools take about 100 kB."""
_TEXT_PACE = 0.25, 0.05
"""Seconds at once and for each token. A mask of 150,000 tokens for a recursive GBNF takes 10 ms."""
_TOKEN_PACE = 1.0, 0.25
"""llama.cpp walks every token that it masks."""
_MISFIT = "The last assistant message does not fit the grammar or schema."
_REMEMBERED_SCHEMAS = 4096

log = structlog.get_logger()


class Compiler:
    """Any thread may use it. `chats` is the chat template's host, for llama.cpp's grammars."""

    def __init__(self, vocabulary: LlamaVocabulary, chats: Host | None = None) -> None:
        self._vocabulary = vocabulary
        self._chats = chats
        self._pieces = cache(partial(_pieces, vocabulary))
        # It starts with the first grammar: indexing a large vocabulary takes a second.
        self._host = Host(f"{__package__}.host", SUBJECT, self._pieces)
        self._lock = threading.Lock()
        self._logged: dict[int, None] = {}

    def compile(
        self, grammar: Grammar, begun: str = "", cancelled: threading.Event | None = None
    ) -> Constraint:
        """`begun` is the start of the text, if the prompt holds it."""
        vocabulary, inner = (
            self._vocabulary,
            partial(self.compile, begun=begun, cancelled=cancelled),
        )

        def check() -> None:
            if cancelled and cancelled.is_set():
                raise RequestError("The request was cancelled.")

        match grammar:
            case Thoughts():
                within = inner(grammar.grammar) if grammar.grammar else None
                return Staged(Thinking.at_start(grammar, vocabulary), within, vocabulary.size)
            case Either(first, second):
                return EitherConstraint([inner(first), inner(second)])
            case TokenGrammar():
                return self._of_tokens(grammar, check)
            case Gbnf(text) if grammar.names_tokens:
                read = vocabulary.tokenize(begun, add_special=False)
                return self._of_tokens(TokenGrammar(text, read=tuple(read)), check)
        return self._of_text(grammar, begun.encode(errors="replace"), check)

    def note_loosened(self, schema: Schema, keywords: Iterable[str], text: str = "") -> None:
        if (keywords := list(keywords)) and self._is_new(text or json.dumps(schema.document)):
            say = log.warning if schema.is_strict else log.info
            say("schema loosened", keywords=keywords)

    def _of_tokens(self, grammar: TokenGrammar, check: Callable[[], None]) -> Constraint:
        vocabulary = self._vocabulary
        if not self._chats:
            raise RequestError("A grammar that names tokens needs the model's chat template.")
        process = self._chats.fork(SUBJECT)
        if not process.start(grammar, Limits(_seconds(len(grammar.text)), *_TOKEN_PACE), check):
            raise RequestError(_MISFIT)
        bound = GrammarConstraint(process, vocabulary.size, vocabulary.end_tokens, False)
        if not grammar.triggers:
            return bound
        return Staged(Waiting.at_start(grammar.triggers, vocabulary), bound, vocabulary.size)

    def _of_text(self, grammar: TextGrammar, begun: bytes, check: Callable[[], None]) -> Constraint:
        schemas = {name: each for name, each in named_parts(grammar) if isinstance(each, Schema)}
        texts = schema_texts(schemas)
        limits = Limits(_seconds(len(begun) + sum(map(len, texts.values()))), *_TEXT_PACE)
        answer = partial(_usual, self._pieces, self._vocabulary)
        for is_plain in False, True:  # The second try keeps only the schemas' structure.
            process = self._host.fork(answer=answer)
            try:
                fits, loosened = process.start((grammar, begun, is_plain), limits, check)
                break
            except TooCostlyError:
                if is_plain or not schemas:
                    raise
        if not fits:
            raise RequestError(_MISFIT)
        for name, keywords in loosened.items():
            self.note_loosened(schemas[name], keywords, texts[name])
        return GrammarConstraint(process, self._vocabulary.size, self._vocabulary.end_tokens)

    def _is_new(self, text: str) -> bool:
        """An agent sends the same tools with every request."""
        with self._lock:
            is_new = self._logged.pop(key := hash(text), True) is not None
            self._logged[key] = None
            if len(self._logged) > _REMEMBERED_SCHEMAS:
                del self._logged[next(iter(self._logged))]
            return is_new


def schema_texts(schemas: Mapping[str, Schema]) -> dict[str, str]:
    """Refuses those that are too large."""
    texts, size_bytes = {}, 0
    for name, schema in schemas.items():
        try:
            texts[name] = json.dumps(schema.document)
        except RecursionError as error:
            raise RequestError("The schema is nested too deeply.") from error
        size_bytes += len(texts[name])
        check_limit("The size of the schemas in bytes", size_bytes, MAX_SCHEMA_BYTES)
    return texts


def _seconds(size_bytes: int) -> float:
    return COMPILE_SECONDS + COMPILE_SECONDS_PER_MIB * min(size_bytes, MAX_SCHEMA_BYTES) / 2**20


def _pieces(vocabulary: LlamaVocabulary) -> Pieces:
    if not (ends := vocabulary.end_tokens):
        raise RequestError("This model has no end token, so it cannot obey a grammar.")
    tokens = range(vocabulary.size)
    return Pieces([b"" if each in ends else vocabulary.piece(each) for each in tokens], ends)


def _usual(
    pieces: Callable[[], Pieces], vocabulary: LlamaVocabulary, text: bytes
) -> list[int] | None:
    return pieces().usual(lambda data: vocabulary.tokenize(data.decode(), add_special=False), text)
