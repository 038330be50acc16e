"""Compiles grammars against one vocabulary, each in a process of its own."""

import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import structlog

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.errors import RequestError
from spectune.runtime.request import Constraint
from spectune.runtime.sandbox.channel import Limits, TooCostlyError
from spectune.runtime.sandbox.parent import ForkServer, Process
from spectune.runtime.structured.grammar.constraint import GrammarConstraint
from spectune.runtime.structured.grammar.either import EitherConstraint
from spectune.runtime.structured.grammar.source import (
    SUBJECT,
    Either,
    Gbnf,
    Grammar,
    Schema,
    TextGrammar,
    TextJob,
    Thoughts,
    TokenGrammar,
    Validation,
    check_limit,
    named_parts,
)
from spectune.runtime.structured.grammar.stage import Staged
from spectune.runtime.structured.grammar.thoughts import Thinking
from spectune.runtime.structured.grammar.triggers import Waiting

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
    """Any thread may use it."""

    def __init__(self, weights: Weights) -> None:
        self._vocabulary = weights.vocabulary
        # It starts with the first grammar: indexing a large vocabulary takes a second.
        self.fork_server = ForkServer(
            f"{__package__}.fork_server", SUBJECT, weights.source_for_helpers
        )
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

    def check_schemas(self, schemas: Mapping[str, Schema]) -> None:
        """Refuses one that no answer could be checked against. Each is named as errors call it."""
        self._validate(schemas, None)

    def violation(self, subject: str, schema: Schema, text: str) -> str:
        """Says how a finished JSON text breaks the schema, or nothing if it does not."""
        return self._validate({subject: schema}, text)

    def _validate(self, schemas: Mapping[str, Schema], text: str | None) -> str:
        size_bytes = len(text or "") + sum(map(len, schema_texts(schemas).values()))
        job = Validation({name: each.document for name, each in schemas.items()}, text)
        violation: str = self.fork_server.start(job, Limits(_seconds(size_bytes), 0.0, 0.0))[0]
        return violation

    def _of_tokens(self, grammar: TokenGrammar, check: Callable[[], None]) -> Constraint:
        vocabulary = self._vocabulary
        process = self._follow(grammar, check)
        start_fallback = None
        if grammar.holes:  # Their schemas are compiled in mid-answer, and may be too costly.
            loosest = replace(grammar, holes=tuple(each.loosest() for each in grammar.holes))
            start_fallback = partial(self._follow, loosest, lambda: None)
        bound = GrammarConstraint(
            process,
            vocabulary.size,
            vocabulary.end_tokens,
            is_canonical=False,
            start_fallback=start_fallback,
        )
        if not grammar.triggers:
            return bound
        return Staged(Waiting.at_start(grammar.triggers, vocabulary), bound, vocabulary.size)

    def _follow(self, grammar: TokenGrammar, check: Callable[[], None]) -> Process:
        answers = [json.dumps(each.schema) for each in grammar.holes if each.kind == "answer"]
        limits = Limits(_seconds(len(grammar.text) + sum(map(len, answers))), *_TOKEN_PACE)
        fits, process = self.fork_server.start(grammar, limits, check=check)
        if not fits:
            raise RequestError(_MISFIT)
        return process

    def _of_text(self, grammar: TextGrammar, begun: bytes, check: Callable[[], None]) -> Constraint:
        schemas = {name: each for name, each in named_parts(grammar) if isinstance(each, Schema)}
        texts = schema_texts(schemas)
        limits = Limits(_seconds(len(begun) + sum(map(len, texts.values()))), *_TEXT_PACE)
        for is_plain in False, True:  # The second try keeps only the schemas' structure.
            job = TextJob(grammar, begun, is_plain)
            try:
                (fits, loosened), process = self.fork_server.start(job, limits, check=check)
                break
            except TooCostlyError:
                if is_plain or not schemas:
                    raise
        if not fits:
            raise RequestError(_MISFIT)
        for name, keywords in loosened.items():
            if not schemas[name].is_strict:
                self._note_loosened(texts[name], keywords)
        vocabulary = self._vocabulary
        return GrammarConstraint(process, vocabulary.size, vocabulary.end_tokens, is_canonical=True)

    def _note_loosened(self, schema_text: str, keywords: list[str]) -> None:
        if keywords and self._is_new(schema_text):
            log.info("schema loosened", keywords=keywords)

    def _is_new(self, text: str) -> bool:
        """A client sends the same schema with every request."""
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
