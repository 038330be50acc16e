"""llama-server's actions on a slot: save it to a named file, restore it from one, or erase it."""

import hashlib
import re
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from spectune.runtime.errors import RequestError, SpectuneError
from spectune.runtime.kvcache.blocks import Block
from spectune.runtime.kvcache.conversation import Conversation
from spectune.runtime.kvcache.manager import KVCacheManager
from spectune.runtime.kvcache.swap_in import Reading, Saved, swap_in
from spectune.runtime.kvcache.transfer import Moves, result_of
from spectune.tuner.conversations.archive import DAMAGE, ArchiveReader, ArchiveWriter, manifest_of
from spectune.tuner.conversations.folder import CACHE, PRIVATE_FOLDER, FolderFullError
from spectune.tuner.conversations.store import ConversationStore, key_of
from spectune.tuner.loading.fingerprint import digest
from spectune.tuner.util.files import replacing

_NO_KEY = hashlib.sha256(b"").hexdigest()
_MAX_NAME_BYTES = 200
_OUR_FOLDERS = re.compile(f"{CACHE}|key-[0-9a-f]{{16}}", re.IGNORECASE)

_Result = TypeVar("_Result")


class Done(NamedTuple):
    tokens: int
    file_bytes: int = 0


def check_name(name: str) -> None:
    """Refuses whatever could leave the folder, or be taken for one of the daemon's own files."""
    is_plain = name.isprintable() and not re.search(r"^\.|[/\\]", name)
    if not is_plain or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise RequestError(
            f"Invalid filename. It must have 1 to {_MAX_NAME_BYTES} bytes, with no slash, control "
            "character or leading dot."
        )
    if _OUR_FOLDERS.fullmatch(name):
        raise RequestError(f"Invalid filename. The daemon uses {name} itself.")


class SlotActions:
    """The actions of one key on one slot. Another key's conversation there counts as none."""

    def __init__(
        self, store: ConversationStore, cache: KVCacheManager, slot: int, key: str
    ) -> None:
        self._store = store
        self._cache = cache
        self._slots = cache.slots
        self._slot = slot
        self._key = key

    def save(self, name: str) -> Moves[Done]:
        if not self._own_tokens():
            raise RequestError(f"Slot {self._slot} holds no conversation of this key's.")
        path = self._path(name)
        conversation = self._slots.save(self._slot)
        size_bytes = self._slots.target.state_bytes(self._slot) + conversation.own_bytes
        size_bytes += sum(len(checkpoint.state) for checkpoint in conversation.checkpoints)
        stack = ExitStack()
        try:
            archive = yield from self._on_writer(partial(self._open, path, size_bytes, stack))
            for block in conversation.blocks:
                data = self._slots.target.save_block(self._slot, block.start, block.end)
                yield from self._on_writer(partial(archive.add_block, block, data))
            finish = partial(self._finish, path, archive, conversation, stack)
            return Done(len(conversation.tokens), (yield from self._on_writer(finish)))
        except BaseException as error:
            self._store.writer.submit(stack.__exit__, type(error), error, None)
            if isinstance(error, FolderFullError):
                raise RequestError(f"Could not save {name}: {error}.") from error
            if isinstance(error, OSError | sqlite3.Error):
                raise SpectuneError(f"Could not save {name}: {_reason(error)}.") from error
            raise

    def restore(self, name: str) -> Moves[Done]:
        path = self._path(name)
        readers = self._store.readers
        try:
            with (yield from result_of(readers.submit(ArchiveReader, path))) as archive:
                conversation = yield from result_of(readers.submit(self._read, archive))
                yield from self._swap_in(conversation, archive)
            return Done(len(conversation.tokens), path.stat().st_size)
        except DAMAGE as error:
            raise RequestError(f"Could not restore {name}: {_reason(error)}.") from error

    def erase(self) -> Moves[Done]:
        yield None
        count = self._own_tokens()
        if count:
            self._cache.host_cache.forget(self._slot)
            self._slots.clear(self._slot)
        return Done(count)

    def _own_tokens(self) -> int:
        entry = self._slots.entries[self._slot]
        return len(entry.tokens) if key_of(entry.origin.owner) == self._key else 0

    def _path(self, name: str) -> Path:
        root = self._store.folder.root
        return root / name if self._key == _NO_KEY else root / f"key-{digest(self._key)}" / name

    def _on_writer(self, work: Callable[[], _Result]) -> Moves[_Result]:
        return result_of(self._store.writer.submit(work))

    def _open(self, path: Path, size_bytes: int, stack: ExitStack) -> ArchiveWriter:
        folder = self._store.folder
        replaced_bytes = folder.catalog.permanent().get(str(path.relative_to(folder.root)), 0)
        folder.make_room(size_bytes - replaced_bytes)
        path.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        scratch = stack.enter_context(replacing(path))
        return stack.enter_context(ArchiveWriter(scratch))

    def _finish(
        self, path: Path, archive: ArchiveWriter, conversation: Conversation, stack: ExitStack
    ) -> int:
        manifest = manifest_of(conversation, self._store.identity)
        manifest.salt = conversation.origin.owner.removeprefix(self._key)
        archive.add_conversation(conversation, manifest)
        stack.close()
        path.chmod(0o600)  # It has taken the mode of any file that it replaced.
        size_bytes = path.stat().st_size
        folder = self._store.folder
        folder.catalog.add_file(str(path.relative_to(folder.root)), size_bytes, None)
        return size_bytes

    def _read(self, archive: ArchiveReader) -> Conversation:
        manifest = archive.manifest()
        if manifest.identity.target != self._store.identity.target:
            raise ValueError("it was saved with another model, or other cache settings or kernels")
        conversation = archive.conversation(self._key + manifest.salt, self._store.identity)
        if len(conversation.tokens) > self._slots.target.size:
            raise ValueError(f"its {len(conversation.tokens)} tokens do not fit in the context")
        return conversation

    def _swap_in(self, conversation: Conversation, archive: ArchiveReader) -> Moves[None]:
        def read_block(block: Block) -> Reading:
            return self._store.readers.submit(archive.block, block)

        yield from self._cache.swap_out.leave(self._slot)
        self._slots.clear(self._slot)
        self._slots.assign(self._slot, conversation.origin)
        saved = Saved(conversation, len(conversation.tokens), read_block)
        yield from swap_in(self._slots, self._slot, saved, self._cache.make_room)
        if self._own_tokens() < len(conversation.tokens):
            raise ValueError("the context has no room for it, or llama.cpp refused it")


def _reason(error: Exception) -> str:
    """Returns the cause with no path in it, since a client may not know the daemon's."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error).partition("\n")[0]
