"""Compiles grammars against one vocabulary, each in a process of its own."""

import json
import threading
from collections.abc import Mapping

import structlog

from spectune.runtime.errors import RequestError
from spectune.runtime.grammar.channel import COMPILE_SECONDS, COMPILE_SECONDS_PER_MIB
from spectune.runtime.grammar.constraint import GrammarConstraint
from spectune.runtime.grammar.process import Host
from spectune.runtime.grammar.source import (
    Grammar,
    Schema,
    TooCostlyError,
    check_limit,
    named_parts,
)
from spectune.runtime.llama.vocabulary import LlamaVocabulary

MAX_SCHEMA_BYTES = 2**20
"""All of a request's schemas together. A coding agent's tools take about 100 kB."""
_REMEMBERED_SCHEMAS = 4096

log = structlog.get_logger()


class Compiler:
    """Any thread may use it. `shown` are control tokens that grammars see as their text."""

    def __init__(self, vocabulary: LlamaVocabulary, shown: Mapping[int, bytes]) -> None:
        self._vocabulary = vocabulary
        self._host = Host(vocabulary, shown)
        self._lock = threading.Lock()
        self._logged: dict[int, None] = {}

    def compile(
        self, grammar: Grammar, begun: str = "", cancelled: threading.Event | None = None
    ) -> GrammarConstraint:
        """`begun` is the start of the text, if the prompt holds it."""
        schemas = {name: each for name, each in named_parts(grammar) if isinstance(each, Schema)}
        texts = _texts(schemas)
        start = begun.encode(errors="replace")
        size_bytes = min(len(start) + sum(map(len, texts.values())), MAX_SCHEMA_BYTES)
        seconds = COMPILE_SECONDS + COMPILE_SECONDS_PER_MIB * size_bytes / 2**20
        for is_plain in False, True:  # The second try keeps only the schemas' structure.
            process, job = self._host.fork(), (seconds, grammar, start, is_plain)
            try:
                fits, loosened = process.start(job, seconds, cancelled)
                break
            except TooCostlyError:
                if is_plain or not schemas:
                    raise
        if not fits:
            raise RequestError("The last assistant message does not fit the grammar or schema.")
        for name, keywords in loosened.items():
            if keywords and self._is_new(texts[name]):
                say = log.warning if schemas[name].is_strict else log.info
                say("schema loosened", keywords=keywords)
        return GrammarConstraint(process, self._vocabulary.size, self._vocabulary.end_tokens)

    def _is_new(self, text: str) -> bool:
        """An agent sends the same tools with every request."""
        with self._lock:
            is_new = self._logged.pop(key := hash(text), True) is not None
            self._logged[key] = None
            if len(self._logged) > _REMEMBERED_SCHEMAS:
                del self._logged[next(iter(self._logged))]
            return is_new


def _texts(schemas: Mapping[str, Schema]) -> dict[str, str]:
    texts, size_bytes = {}, 0
    for name, schema in schemas.items():
        try:
            texts[name] = json.dumps(schema.document)
        except RecursionError as error:
            raise RequestError("The schema is nested too deeply.") from error
        size_bytes += len(texts[name])
        check_limit("The size of the schemas in bytes", size_bytes, MAX_SCHEMA_BYTES)
    return texts
