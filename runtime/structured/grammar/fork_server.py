"""The program that indexes a vocabulary, and forks a process for each grammar and each check."""

from functools import partial

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.channel import ModelSource
from spectune.runtime.sandbox.child import Step, run_fork_server
from spectune.runtime.structured.grammar import gbnf
from spectune.runtime.structured.grammar.alphabet import Alphabet
from spectune.runtime.structured.grammar.follower import Follower
from spectune.runtime.structured.grammar.holes import HoleIndex
from spectune.runtime.structured.grammar.matcher import Matcher, Tokenizer
from spectune.runtime.structured.grammar.schema.lark import to_lark
from spectune.runtime.structured.grammar.schema.validation import first_violation
from spectune.runtime.structured.grammar.shims import Model
from spectune.runtime.structured.grammar.source import (
    Gbnf,
    Schema,
    TextJob,
    TokenGrammar,
    Validation,
    named_parts,
)


class _Grammars:
    _index: HoleIndex

    def prepare(self, setup: ModelSource) -> object:
        alphabet = Alphabet(Model(setup))
        if not alphabet.end_tokens:
            raise RequestError("This model has no end token, so it cannot obey a grammar.")
        self._index = HoleIndex(Tokenizer(alphabet))
        # The libraries then set themselves up once, and not in each process.
        sample = {"pattern": r"^([a-z\d]|.)+$"}
        to_lark(sample, is_plain=False)
        return first_violation(Validation({"A sample": sample}, "1"))

    def start(self, job: TextJob | TokenGrammar | Validation) -> tuple[object, Step | None]:
        if isinstance(job, Validation):
            return first_violation(job), None
        if isinstance(job, TokenGrammar):
            follower = Follower(self._index, job)
            return follower.fits, partial(_step, follower)
        return self._start_text(job)

    def _start_text(self, job: TextJob) -> tuple[object, Step]:
        larks = {}
        loosened = {}
        for name, part in named_parts(job.grammar):
            if isinstance(part, Schema):
                larks[name], loosened[name] = to_lark(part.document, job.is_plain)
            elif isinstance(part, Gbnf):
                larks[name] = gbnf.to_lark(part.text)
            else:
                larks[name] = part.lark
        matcher = Matcher(self._index.tokenizer, larks, is_json=bool(loosened), is_canonical=True)
        fits = matcher.begin(job.begun)
        if fits:
            matcher.mask()  # A grammar that no text can match fails here, not in the loop.
        return (fits, loosened), partial(_step, matcher)


def _step(grammar: Follower | Matcher, question: tuple[list[int], list[int] | None]) -> object:
    accepted, path = question
    if accepted:
        grammar.accept(accepted)
    return grammar.mask() if path is None else grammar.walk(path)


if __name__ == "__main__":
    run_fork_server(_Grammars())
