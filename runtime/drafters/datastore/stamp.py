"""Which vocabulary a datastore's ids belong to."""

import hashlib
import struct
from typing import Protocol, Self

from pydantic import BaseModel, ConfigDict


class Pieces(Protocol):
    @property
    def size(self) -> int: ...

    def piece(self, token: int) -> bytes: ...


class Stamp(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: str
    """The name of the model's file, for messages only."""
    size: int
    digest: str

    @classmethod
    def of(cls, vocabulary: Pieces, model: str) -> Self:
        return cls(model=model, size=vocabulary.size, digest=digest_of(vocabulary))


def digest_of(vocabulary: Pieces) -> str:
    """Returns a hash of the text that each id prints.

    Control and padding tokens print nothing and are left out: they are what differs between the
    models of one family, and no corpus holds them.
    """
    digest = hashlib.sha256()
    for token in range(vocabulary.size):
        if piece := vocabulary.piece(token):
            digest.update(struct.pack("<II", token, len(piece)) + piece)
    return digest.hexdigest()
