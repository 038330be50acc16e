"""One of a request's answers, before it is queued."""

from dataclasses import dataclass, replace
from typing import Self

from spectune.runtime.backends.llama.samplers import with_ready_chain
from spectune.runtime.request import Request
from spectune.runtime.sandbox.cancellation import checking
from spectune.runtime.structured.grammar.source import Grammar
from spectune.tuner.chat.checks import StrictSchemas
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.parser import OutputParser

_BYTES_PER_BREAKER_PAIR = 1024


@dataclass(frozen=True, slots=True)
class Choice:
    """Holds a request that lacks only its compiled grammar and DRY breakers, and its parser."""

    request: Request
    parser: OutputParser
    """This parser is never fed. Each answer gets a copy of it."""
    grammar: Grammar | None
    begun: str
    strict: StrictSchemas

    def another(self, seed_offset: int) -> Self:
        """Returns another choice for this prompt. The same seed would give the same answer."""
        sampling = self.request.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + seed_offset)
        request = replace(self.request, sampling=sampling)
        return replace(self, request=request)

    @property
    def needs_compiling(self) -> bool:
        return bool(self.grammar) or self.request.sampling.uses_dry

    @property
    def breaker_bytes(self) -> int:
        """Returns the size of a body that is as much work as comparing DRY's breakers in pairs."""
        sampling = self.request.sampling
        breakers = len(sampling.dry_sequence_breakers) if sampling.uses_dry else 0
        return breakers**2 * _BYTES_PER_BREAKER_PAIR

    def compiled(self, composer: Composer) -> Request:
        request = self.request
        if request.sampling.uses_dry:
            sampling = with_ready_chain(request.sampling, composer.vocabulary)
            request = replace(request, sampling=sampling)
        if not self.grammar:
            return request
        with checking(None):  # The wait for the grammar's process is no work of this thread's.
            constraint = composer.compiler.compile(self.grammar, self.begun)
        return replace(request, constraint=constraint)

    def checked_and_compiled(self, composer: Composer) -> Request:
        """Compiles the request, and refuses a strict schema that no answer could be checked by."""
        request = self.compiled(composer)
        if self.strict:
            composer.compiler.check_schemas(self.strict.by_subject())
        return request
