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
    hides_thoughts: bool
    """Whether the grammar is kept from the thoughts."""
    recent: tuple[int, ...] = ()
    """The last tokens, enough to hold a tag."""
    spent: int | None = None
    """How many tokens this thought has so far, or None outside a thought."""
    ending: tuple[int, ...] = ()
    """The tokens that are left to force."""

    @staticmethod
    def at_start(thoughts: Thoughts, vocabulary: LlamaVocabulary) -> "Thinking":
        is_lazy = isinstance(thoughts.grammar, TokenGrammar) and bool(thoughts.grammar.triggers)
        stage = Thinking(thoughts, vocabulary.piece, hides_thoughts=is_lazy)
        for token in thoughts.read:
            stage, _ = stage.after(token)
        return stage

    @property
    def forced(self) -> int | None:
        return self.ending[0] if self.ending else None

    @property
    def binds(self) -> bool:
        return not self.hides_thoughts or self.spent is None

    def after(self, token: int) -> tuple["Thinking", tuple[int, ...]]:
        thoughts = self.thoughts
        shown = (token,) if self.binds else ()
        tags = (thoughts.opening,) if self.spent is None else thoughts.closings
        max_tag_length = max(map(len, tags))
        recent = (*self.recent, token)[-max_tag_length:]
        completed_tags = (tag for tag in tags if recent[-len(tag) :] == tag)
        tag = max(completed_tags, key=len, default=())
        if self.spent is None:
            if not tag:
                return self._replace(recent=recent), shown
            ending = thoughts.ending if thoughts.budget == 0 else ()
            return self._replace(recent=(), spent=0, ending=ending), shown
        if tag:  # It may be a trigger too.
            return self._replace(recent=(), spent=None, ending=()), shown or tag
        spent = self.spent + 1
        ending = self.ending
        if ending:
            if token == ending[0]:  # Only the prompt's tokens can differ.
                ending = ending[1:]
        elif thoughts.budget is not None and spent >= thoughts.budget and self._is_whole(token):
            ending = thoughts.ending
        return self._replace(recent=recent, spent=spent, ending=ending), shown

    def _is_whole(self, token: int) -> bool:
        """Says whether the token's bytes end with a whole character."""
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        piece = self.piece(token)
        if not piece:
            return True
        if not decoder.decode(piece):
            return False
        pending_bytes, _ = decoder.getstate()
        return not pending_bytes
