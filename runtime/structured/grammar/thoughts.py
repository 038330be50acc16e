"""Follows a model into and out of its thoughts, and ends one that has spent its budget."""

import codecs
from collections.abc import Callable
from typing import NamedTuple

from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.structured.grammar.source import Thoughts, TokenGrammar


class Thinking(NamedTuple):
    """As in llama-server, each thought has the whole budget, and no character is cut in two."""

    thoughts: Thoughts
    piece: Callable[[int], bytes]
    hides: bool
    """Whether the grammar is kept from the thoughts."""
    recent: tuple[int, ...] = ()
    """Enough tokens to hold a tag."""
    spent: int | None = None
    """None outside a thought."""
    ending: tuple[int, ...] = ()
    """What is left to force."""

    @staticmethod
    def at_start(thoughts: Thoughts, vocabulary: LlamaVocabulary) -> "Thinking":
        hides = isinstance(thoughts.grammar, TokenGrammar) and bool(thoughts.grammar.triggers)
        place = Thinking(thoughts, vocabulary.piece, hides)
        for token in thoughts.read:
            place = place.after(token)[0]
        return place

    @property
    def forced(self) -> int | None:
        return self.ending[0] if self.ending else None

    @property
    def binds(self) -> bool:
        return not self.hides or self.spent is None

    def after(self, token: int) -> tuple["Thinking", tuple[int, ...]]:
        thoughts, shown = self.thoughts, (token,) if self.binds else ()
        tags = (thoughts.opening,) if self.spent is None else thoughts.closings
        recent = (*self.recent, token)[-max(map(len, tags)) :]
        tag = max((each for each in tags if recent[-len(each) :] == each), key=len, default=())
        if self.spent is None:
            if not tag:
                return self._replace(recent=recent), shown
            ending = thoughts.ending if thoughts.budget == 0 else ()
            return self._replace(recent=(), spent=0, ending=ending), shown
        if tag:  # It may be a trigger too.
            return self._replace(recent=(), spent=None, ending=()), shown or tag
        spent, ending = self.spent + 1, self.ending
        if ending:
            ending = ending[token == ending[0] :]  # Only the prompt's tokens can differ.
        elif thoughts.budget is not None and spent >= thoughts.budget and self._is_whole(token):
            ending = thoughts.ending
        return self._replace(recent=recent, spent=spent, ending=ending), shown

    def _is_whole(self, token: int) -> bool:
        """Whether the token's bytes end with a whole character."""
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        piece = self.piece(token)
        return not piece or (bool(decoder.decode(piece)) and not decoder.getstate()[0])
