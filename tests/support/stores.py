"""Datastores straight from token ids."""

from dataclasses import dataclass

from spectune.runtime.drafters.datastore.stamp import Stamp
from spectune.runtime.drafters.datastore.writer import CHUNK_TOKENS, Writer


@dataclass(frozen=True)
class Numerals:
    """A vocabulary in which each id prints as itself."""

    size: int

    def piece(self, token):
        return b"%d " % token


def write_store(path, documents, vocabulary=None, chunk_tokens=CHUNK_TOKENS):
    """With no vocabulary it takes ids up to 262,143, and no model will accept it."""
    if vocabulary:
        stamp = Stamp.of(vocabulary, "test.gguf")
    else:
        stamp = Stamp(model="test.gguf", size=2**18, digest="")
    with path.open("w+b") as file:
        fill(Writer(file, stamp, chunk_tokens), documents)
    return path


def fill(writer, documents):
    for document in documents:
        writer.add(document)
        writer.end_document()
    writer.finish()
