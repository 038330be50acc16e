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
_TEXT_STEP_SECONDS = 0.25
_TEXT_SECONDS_PER_TOKEN = 0.05
"""A mask of 150,000 tokens for a recursive GBNF takes 10 ms."""
_TOKEN_GRAMMAR_STEP_SECONDS = 1.0
_TOKEN_GRAMMAR_SECONDS_PER_TOKEN = 0.25
"""llama.cpp walks every token that it masks."""
_MISFIT = "The last assistant message does not fit the grammar or schema."
_REMEMBERED_SCHEMAS = 4096

log = structlog.get_logger()


class Compiler:
    """Compiles grammars into constraints. Any thread may use it."""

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
        vocabulary = self._vocabulary
        compile_part = partial(self.compile, begun=begun, cancelled=cancelled)

        def check() -> None:
            if cancelled and cancelled.is_set():
                raise RequestError("The request was cancelled.")

        match grammar:
            case Thoughts():
                inner = compile_part(grammar.grammar) if grammar.grammar else None
                return Staged(Thinking.at_start(grammar, vocabulary), inner, vocabulary.size)
            case Either(first, second):
                return EitherConstraint([compile_part(first), compile_part(second)])
            case TokenGrammar():
                return self._compile_token_grammar(grammar, check)
            case Gbnf(text) if grammar.names_tokens:
                read = vocabulary.tokenize(begun, add_special=False)
                return self._compile_token_grammar(TokenGrammar(text, read=tuple(read)), check)
        return self._compile_text_grammar(grammar, begun.encode(errors="replace"), check)

    def check_schemas(self, schemas: Mapping[str, Schema]) -> None:
        """Refuses a schema that no answer could be checked against. Errors call each by its key."""
        self._validate(schemas, None)

    def violation(self, subject: str, schema: Schema, text: str) -> str:
        """Says how a finished JSON text breaks the schema, or nothing if it does not."""
        return self._validate({subject: schema}, text)

    def _validate(self, schemas: Mapping[str, Schema], text: str | None) -> str:
        schema_bytes = sum(map(len, schema_texts(schemas).values()))
        size_bytes = len(text or "") + schema_bytes
        job = Validation({name: schema.document for name, schema in schemas.items()}, text)
        limits = Limits(_compile_seconds(size_bytes), step_seconds=0.0, token_seconds=0.0)
        violation: str = self.fork_server.start(job, limits)[0]
        return violation

    def _compile_token_grammar(
        self, grammar: TokenGrammar, check: Callable[[], None]
    ) -> Constraint:
        vocabulary = self._vocabulary
        process = self._start_follower(grammar, check)
        start_fallback = None
        if grammar.holes:  # Their schemas are compiled in mid-answer, and may be too costly.
            loosest = replace(grammar, holes=tuple(hole.loosest() for hole in grammar.holes))
            start_fallback = partial(self._start_follower, loosest, lambda: None)
        constraint = GrammarConstraint(
            process,
            vocabulary.size,
            vocabulary.end_tokens,
            is_canonical=False,
            start_fallback=start_fallback,
        )
        if not grammar.triggers:
            return constraint
        return Staged(Waiting.at_start(grammar.triggers, vocabulary), constraint, vocabulary.size)

    def _start_follower(self, grammar: TokenGrammar, check: Callable[[], None]) -> Process:
        answers = [json.dumps(hole.schema) for hole in grammar.holes if hole.kind == "answer"]
        size_bytes = len(grammar.text) + sum(map(len, answers))
        limits = Limits(
            _compile_seconds(size_bytes),
            _TOKEN_GRAMMAR_STEP_SECONDS,
            _TOKEN_GRAMMAR_SECONDS_PER_TOKEN,
        )
        fits, process = self.fork_server.start(grammar, limits, check=check)
        if not fits:
            raise RequestError(_MISFIT)
        return process

    def _compile_text_grammar(
        self, grammar: TextGrammar, begun: bytes, check: Callable[[], None]
    ) -> Constraint:
        schemas = {name: part for name, part in named_parts(grammar) if isinstance(part, Schema)}
        texts = schema_texts(schemas)
        size_bytes = len(begun) + sum(map(len, texts.values()))
        limits = Limits(_compile_seconds(size_bytes), _TEXT_STEP_SECONDS, _TEXT_SECONDS_PER_TOKEN)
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
                self._log_loosened(texts[name], keywords)
        vocabulary = self._vocabulary
        return GrammarConstraint(process, vocabulary.size, vocabulary.end_tokens, is_canonical=True)

    def _log_loosened(self, schema_text: str, keywords: list[str]) -> None:
        if keywords and self._is_new(schema_text):
            log.info("schema loosened", keywords=keywords)

    def _is_new(self, text: str) -> bool:
        """Remembers the most recent schemas, since a client sends the same with every request."""
        key = hash(text)
        with self._lock:
            is_new = key not in self._logged
            self._logged.pop(key, None)
            self._logged[key] = None
            if len(self._logged) > _REMEMBERED_SCHEMAS:
                oldest = next(iter(self._logged))
                del self._logged[oldest]
            return is_new


def schema_texts(schemas: Mapping[str, Schema]) -> dict[str, str]:
    """Returns each schema as JSON, and refuses them if together they are too large."""
    texts = {}
    size_bytes = 0
    for name, schema in schemas.items():
        try:
            texts[name] = json.dumps(schema.document)
        except RecursionError as error:
            raise RequestError("The schema is nested too deeply.") from error
        size_bytes += len(texts[name])
        check_limit("The size of the schemas in bytes", size_bytes, MAX_SCHEMA_BYTES)
    return texts


def _compile_seconds(size_bytes: int) -> float:
    return COMPILE_SECONDS + COMPILE_SECONDS_PER_MIB * min(size_bytes, MAX_SCHEMA_BYTES) / 2**20
