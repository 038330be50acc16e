"""A conversation's file: a zip, which has a checksum for each part, with nothing compressed.

Its parts are `manifest.json`, `tokens`, `rest`, `checkpoint-N` and `drafter-N`. A file that was
saved by name also has `block-N`. In the others, each block is a file that conversations share.
"""

import zipfile
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from spectune.runtime.kvcache.blocks import Block, blocks_of
from spectune.runtime.kvcache.conversation import Conversation, DrafterState, Origin
from spectune.runtime.retention import Checkpoint, reach
from spectune.tuner.conversations.identity import Identity

DAMAGE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile)
"""What reading a damaged file may raise."""

_TOKEN = np.dtype(">i4")
"""The high byte is first, so that texts which begin alike sort side by side."""

Count = Annotated[int, Field(ge=0)]


class CheckpointEntry(BaseModel):
    tokens: Count
    is_opening: bool


class DrafterEntry(BaseModel):
    name: str
    start: Count
    end: Count


class Manifest(BaseModel):
    version: Literal[1] = 1
    identity: Identity
    scope: str = ""
    """In a file that is found by its tokens: a digest of the target's identity and the owner."""
    salt: str = ""
    """In a file that was saved by name: what its request's `cache_salt` added to the owner."""
    prompt_tokens: Count
    has_blocks: bool
    floor: Count
    checkpoints: list[CheckpointEntry]
    drafters: list[DrafterEntry]

    def reusable_tokens(self, shared_tokens: int) -> int:
        checkpoints = [Checkpoint(entry.tokens, bytearray()) for entry in self.checkpoints]
        return reach(shared_tokens, self.floor, checkpoints)


def pack_tokens(tokens: list[int]) -> bytes:
    return np.array(tokens, _TOKEN).tobytes()


def unpack_tokens(data: bytes | bytearray) -> list[int]:
    tokens: list[int] = np.frombuffer(data, _TOKEN).tolist()
    return tokens


def manifest_of(conversation: Conversation, identity: Identity) -> Manifest:
    return Manifest(
        identity=identity,
        prompt_tokens=conversation.origin.prompt_tokens,
        has_blocks=bool(conversation.blocks),
        floor=conversation.floor,
        checkpoints=[
            CheckpointEntry(tokens=checkpoint.tokens, is_opening=checkpoint.is_opening)
            for checkpoint in conversation.checkpoints
        ],
        drafters=[
            DrafterEntry(name=name, start=state.start, end=state.end)
            for name, state in conversation.drafters.items()
        ],
    )


class ArchiveWriter(zipfile.ZipFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "w")

    def add_conversation(self, conversation: Conversation, manifest: Manifest) -> None:
        self.writestr("manifest.json", manifest.model_dump_json())
        self.writestr("tokens", pack_tokens(conversation.tokens))
        self.writestr("rest", conversation.rest)
        for number, checkpoint in enumerate(conversation.checkpoints):
            self.writestr(f"checkpoint-{number}", checkpoint.state)
        for number, state in enumerate(conversation.drafters.values()):
            self.writestr(f"drafter-{number}", state.data)

    def add_block(self, block: Block, data: bytearray) -> None:
        self.writestr(f"block-{block.start}", data)


class ArchiveReader(zipfile.ZipFile):
    """Any method may raise one of `DAMAGE`."""

    def manifest(self) -> Manifest:
        return Manifest.model_validate_json(self._part("manifest.json"))

    def tokens(self) -> list[int]:
        return unpack_tokens(self._part("tokens"))

    def block(self, block: Block) -> bytearray:
        return self._part(f"block-{block.start}")

    def conversation(self, owner: str, identity: Identity) -> Conversation:
        """The drafters' states are left out if other drafters made them."""
        manifest = self.manifest()
        tokens = self.tokens()
        drafters = manifest.drafters if manifest.identity == identity else []
        return Conversation(
            origin=Origin(owner, manifest.prompt_tokens),
            tokens=tokens,
            blocks=blocks_of(owner, tokens) if manifest.has_blocks else [],
            rest=self._part("rest"),
            floor=manifest.floor,
            checkpoints=[
                Checkpoint(entry.tokens, self._part(f"checkpoint-{number}"), entry.is_opening)
                for number, entry in enumerate(manifest.checkpoints)
            ],
            drafters={
                entry.name: DrafterState(entry.start, entry.end, self._part(f"drafter-{number}"))
                for number, entry in enumerate(drafters)
            },
        )

    def _part(self, name: str) -> bytearray:
        if self.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its {name} is compressed")
        return bytearray(self.read(name))
