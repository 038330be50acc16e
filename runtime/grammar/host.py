"""The program that indexes a vocabulary for llguidance, and forks a process for each grammar."""

from collections.abc import Callable
from typing import Any

from spectune.runtime.grammar import schema
from spectune.runtime.grammar.matcher import Matcher, Tokenizer
from spectune.runtime.grammar.pieces import Pieces
from spectune.runtime.grammar.source import TextGrammar
from spectune.runtime.processes.child import Step, host


class _Grammars:
    _tokenizer: Tokenizer

    def prepare(self, setup: Pieces) -> object:
        self._tokenizer = Tokenizer(setup)
        # Python's own expressions are then compiled once, and not in each process.
        return schema.to_lark({"pattern": r"^([a-z\d]|.)+$"}, is_plain=False)

    def start(
        self, job: tuple[TextGrammar, bytes, bool], ask: Callable[[Any], Any]
    ) -> tuple[object, Step]:
        grammar, begun, is_plain = job
        self._tokenizer.consult(ask)
        matcher = Matcher(self._tokenizer, grammar, is_plain)
        if fits := matcher.begin(begun):
            matcher.mask()  # A grammar that no text can match fails here, not in the loop.

        def step(question: tuple[list[int], list[int] | None]) -> object:
            accepted, path = question
            if accepted:
                matcher.accept(accepted)
            return matcher.mask() if path is None else matcher.walk(path)

        return (fits, matcher.loosened), step


if __name__ == "__main__":
    host(_Grammars())
