"""One of a request's answers, before it is queued."""

from dataclasses import dataclass, replace
from typing import Self

from spectune.runtime.checkpoints import checking
from spectune.runtime.grammar.source import Grammar
from spectune.runtime.request import Request
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.parser import OutputParser


@dataclass(frozen=True, slots=True)
class Choice:
    """A request that lacks only its compiled grammar, and the parser for its answer."""

    request: Request
    parser: OutputParser
    grammar: Grammar | None
    begun: str

    def another(self, number: int) -> Self:
        """To the same prompt. With the same seed it would be the same answer."""
        sampling = self.request.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + number)
        request = replace(self.request, sampling=sampling)
        return replace(self, request=request, parser=self.parser.another())

    def compiled(self, composer: Composer) -> Request:
        if not self.grammar:
            return self.request
        with checking(None):  # The compiler tokenizes from native code, which must not be unwound.
            constraint = composer.compiler.compile(self.grammar, self.begun)
        return replace(self.request, constraint=constraint)
