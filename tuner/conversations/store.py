"""The cache's third tier: conversations that come back by themselves when a prompt matches.

One thread writes and two read. Whatever goes wrong there costs a prefill and a line in the log.
"""

import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import structlog

from spectune.runtime.kvcache.blocks import Block, blocks_of
from spectune.runtime.kvcache.conversation import Conversation, Origin, is_superseded
from spectune.runtime.kvcache.transfer import done
from spectune.runtime.model import shared_prefix
from spectune.runtime.retention import thin
from spectune.runtime.sandbox.memory import RESERVE_BYTES, usable_memory_bytes
from spectune.tuner.conversations import block_file
from spectune.tuner.conversations.archive import DAMAGE, ArchiveReader, ArchiveWriter, manifest_of
from spectune.tuner.conversations.catalog import Listed, listed_bytes
from spectune.tuner.conversations.folder import CACHE, Folder, is_damage
from spectune.tuner.conversations.identity import Identity
from spectune.tuner.loading.fingerprint import digest

_READERS = 2
_BACKLOG_BYTES = 2**28
_MAX_CHECKPOINTS = 4
"""All of a file's checkpoints are read before its next turn can start."""
_ZIP_BYTES = 4096
"""A conversation's file has no more than this beside its parts."""

_Result = TypeVar("_Result")

_log = structlog.get_logger()


class _Text(NamedTuple):
    origin: Origin
    tokens: list[int]


def key_of(owner: str) -> str:
    """Returns the part of an owner that stands for its key. Any `cache_salt` follows that."""
    return owner.partition(" ")[0]


class ConversationStore:
    """It stands behind the runtime's `Disk`, which explains the methods."""

    def __init__(self, folder: Folder, identity: Identity) -> None:
        self.folder = folder
        self.identity = identity
        self.writer = ThreadPoolExecutor(1, "conversation-writer")
        self.readers = ThreadPoolExecutor(_READERS, "conversation-reader")
        self._lock = threading.Lock()
        self._unwritten_blocks: dict[str, bytearray] = {}
        self._unwritten_conversations: list[Conversation] = []
        self._last_write = done(None)
        self._has_lost_a_block = False

    def find(self, owner: str, tokens: list[int], at_least: int) -> Future[Conversation | None]:
        return self.readers.submit(self._safely, partial(self._find, owner, tokens, at_least))

    def read_block(self, owner: str, block: Block) -> Future[bytearray | None]:
        if data := self._unwritten_blocks.get(block.name):
            return done(data)
        return self.readers.submit(self._safely, partial(self._read_block, owner, block))

    def holds(self, owner: str, block: Block) -> bool:
        is_unwritten = block.name in self._unwritten_blocks
        return is_unwritten or self.folder.is_known(self._block_name(owner, block))

    def write_block(self, owner: str, block: Block, data: bytearray) -> None:
        bytes_to_its_end = len(data) * block.end // (block.end - block.start)
        if bytes_to_its_end > self.folder.limit_bytes:  # It would evict the blocks before it.
            return
        if self.backlog() and usable_memory_bytes() < RESERVE_BYTES:
            _log.warning("could not save a conversation", reason="the disk is too far behind")
            return
        with self._lock:
            self._unwritten_blocks[block.name] = data
        self._write(partial(self._write_block, owner, block))

    def write_conversation(self, conversation: Conversation) -> None:
        checkpoints = list(conversation.checkpoints)
        while len(checkpoints) > _MAX_CHECKPOINTS:
            thin(checkpoints)
        conversation = replace(conversation, checkpoints=checkpoints)
        with self._lock:
            self._unwritten_conversations.append(conversation)
        self._write(partial(self._write_conversation, conversation))

    def backlog(self) -> Future[None] | None:
        with self._lock:
            unwritten_bytes = sum(map(len, self._unwritten_blocks.values()))
        return self._last_write if unwritten_bytes > _BACKLOG_BYTES else None

    def close(self) -> None:
        """Returns once all has been written."""
        self.readers.shutdown()
        self.writer.shutdown()

    def _find(self, owner: str, tokens: list[int], at_least: int) -> Conversation | None:
        best = None
        with self._lock:
            unwritten = list(self._unwritten_conversations)
        for conversation in unwritten:
            count = conversation.reusable_tokens(shared_prefix(conversation.tokens, tokens))
            if conversation.origin.owner == owner and count >= at_least:
                best = conversation
                at_least = count + 1
        best_name = None
        for name, stored in self.folder.catalog.neighbours(self._scope(owner), tokens):
            shared_tokens = shared_prefix(stored, tokens)
            if shared_tokens < at_least:
                continue
            manifest = self._from_archive(name, ArchiveReader.manifest)
            if manifest and manifest.reusable_tokens(shared_tokens) >= at_least:
                best_name = name
                at_least = manifest.reusable_tokens(shared_tokens) + 1
        if not best_name:
            return best
        read = partial(ArchiveReader.conversation, owner=owner, identity=self.identity)
        if found := self._from_archive(best_name, read):
            self._write(partial(self._touch, found))
        return found or best

    def _from_archive(self, name: str, read: Callable[[ArchiveReader], _Result]) -> _Result | None:
        try:
            with ArchiveReader(self.folder.root / name) as archive:
                if f"/{archive.manifest().scope}-" not in name:
                    raise ValueError("it is another model's, or another owner's")
                return read(archive)
        except DAMAGE as error:
            self._give_up_on(name, error)
            return None

    def _read_block(self, owner: str, block: Block) -> bytearray | None:
        name = self._block_name(owner, block)
        try:
            data = block_file.read(self.folder.root / name, name)
        except DAMAGE as error:
            self.folder.forget(name)
            self._give_up_on(name, error)
            return None
        self.folder.remember(name)
        return data

    def _give_up_on(self, name: str, error: Exception) -> None:
        path = self.folder.root / name
        _log.warning("could not read a saved conversation", path=str(path), reason=str(error))
        is_passing = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        if not is_passing:
            self._write(partial(self.folder.remove, name))

    def _write_block(self, owner: str, block: Block) -> None:
        name = self._block_name(owner, block)
        data = self._unwritten_blocks[block.name]
        had_lost_a_block = self._has_lost_a_block
        self._has_lost_a_block = True
        try:
            if self.folder.catalog.touch([name]) or not (self.folder.root / name).exists():
                with self.folder.writing(name, block_file.size_of(data)) as path:
                    block_file.write(path, name, data)
            self.folder.remember(name)
            self._has_lost_a_block = had_lost_a_block
        except OSError:
            if not had_lost_a_block:  # The rest of a conversation's failures would say the same.
                raise
        finally:
            with self._lock:
                del self._unwritten_blocks[block.name]

    def _write_conversation(self, conversation: Conversation) -> None:
        is_whole = not self._has_lost_a_block
        self._has_lost_a_block = False
        try:
            if is_whole:
                self._write_archive(conversation)
                self._touch(conversation)
                self._remove_earlier_turns(conversation)
        finally:
            with self._lock:
                self._unwritten_conversations.remove(conversation)

    def _write_archive(self, conversation: Conversation) -> None:
        owner = conversation.origin.owner
        tokens = conversation.tokens
        name = self._conversation_name(owner, tokens)
        manifest = manifest_of(conversation, self.identity)
        manifest.scope = self._scope(owner)
        size_bytes = conversation.own_bytes + 2 * listed_bytes(tokens) + _ZIP_BYTES
        size_bytes += sum(len(checkpoint.state) for checkpoint in conversation.checkpoints)
        with self.folder.writing(name, size_bytes) as path, ArchiveWriter(path) as archive:
            archive.add_conversation(conversation, manifest)
        self.folder.catalog.add_text(name, manifest.scope, tokens)

    def _touch(self, conversation: Conversation) -> None:
        owner = conversation.origin.owner
        names = [self._block_name(owner, block) for block in conversation.blocks]
        names.append(self._conversation_name(owner, conversation.tokens))
        for name in self.folder.catalog.touch(names):  # Another daemon may have evicted it.
            self.folder.forget(name)

    def _remove_earlier_turns(self, conversation: Conversation) -> None:
        """Their last blocks go too. Any others may be shared, and are left to grow old."""
        owner = conversation.origin.owner
        tokens = conversation.tokens
        for listed in self.folder.catalog.neighbours(self._scope(owner), tokens):
            if listed.tokens != tokens and self._is_earlier_turn(listed, conversation):
                self.folder.remove(listed.name)
                last_block = blocks_of(owner, listed.tokens)[-1]
                if last_block not in conversation.blocks:
                    self.folder.remove(self._block_name(owner, last_block))

    def _is_earlier_turn(self, listed: Listed, conversation: Conversation) -> bool:
        manifest = self._from_archive(listed.name, ArchiveReader.manifest)
        if not manifest:
            return False
        text = _Text(Origin(conversation.origin.owner, manifest.prompt_tokens), listed.tokens)
        shared_tokens = shared_prefix(listed.tokens, conversation.tokens)
        return is_superseded(text, shared_tokens, len(conversation.tokens))

    def _write(self, work: Callable[[], None]) -> None:
        self._last_write = self.writer.submit(self._safely, work, "could not save a conversation")

    def _safely(
        self, work: Callable[[], _Result], event: str = "could not read a saved conversation"
    ) -> _Result | None:
        try:
            return work()
        except Exception as error:
            _log.warning(event, path=str(self.folder.root), reason=str(error) or repr(error))
            if isinstance(error, sqlite3.Error) and is_damage(error):
                with suppress(OSError, sqlite3.Error):  # The next failure tries again.
                    self.folder.rebuild_catalog(str(error))
            return None

    def _scope(self, owner: str) -> str:
        return digest(self.identity.target, ascii(owner))

    def _block_name(self, owner: str, block: Block) -> str:
        return f"{self._stem(owner)}-{block.name[:32]}.block"

    def _conversation_name(self, owner: str, tokens: list[int]) -> str:
        return f"{self._stem(owner)}-{blocks_of(owner, tokens)[-1].name[:32]}.conversation"

    def _stem(self, owner: str) -> str:
        return f"{CACHE}/{digest(key_of(owner))}/{self._scope(owner)}"
