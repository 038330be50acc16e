"""A vocabulary as bytes, and the way back from bytes to tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

_ANCHOR = b"\n"


@dataclass(frozen=True, slots=True)
class Pieces:
    """A token that no text matches has no bytes."""

    tokens: Sequence[bytes]
    end_tokens: frozenset[int]

    def usual(self, tokenize: Callable[[bytes], list[int]], text: bytes) -> list[int] | None:
        """Tokens that spell exactly `text`, though tokenizers add a space or normalise."""
        for anchor in b"", _ANCHOR:
            tokens = tokenize(anchor + text)
            for start in range(3):
                pieces = [self.tokens[each] for each in tokens[start:]]
                if all(pieces) and b"".join(pieces) == text:
                    return tokens[start:]
        return None
