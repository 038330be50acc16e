"""A loaded model's cache and batch: the real thing behind `model.Context`."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Literal, NoReturn

import llama_cpp

from spectune.runtime.backends.decoder import Decoder
from spectune.runtime.backends.llama import library, native
from spectune.runtime.backends.llama.cache.blocks import Blocks
from spectune.runtime.backends.llama.cache.branches import Branches
from spectune.runtime.backends.llama.cache.replay import ReplayRollback, can_replay
from spectune.runtime.backends.llama.cache.rollback import PARTIAL, Rollback, StateRollback
from spectune.runtime.backends.llama.cache.window import (
    WindowRollback,
    free_sequences,
    window_cells,
)
from spectune.runtime.backends.llama.devices import rpc
from spectune.runtime.backends.llama.hidden import KEPT_TOKENS, HiddenStates
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.backends.llama.opening import FLASH_ATTENTION, open_with_outputs
from spectune.runtime.backends.llama.outputs import ROWS_A_SLOT, Outputs, Span
from spectune.runtime.backends.llama.threads import ThreadPools
from spectune.runtime.backends.llama.vision.tile_batches import TileBatches
from spectune.runtime.cells import Cells
from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.errors import DecodeError
from spectune.runtime.images import whole_tiles
from spectune.runtime.model import Feed, Row, shape_of
from spectune.runtime.retention import DEFAULT_RETENTION, NO_CHECKPOINTS, Checkpoint, Retention
from spectune.runtime.sampling.logits import CONFIDENCE_TOKENS
from spectune.runtime.sampling.sampler import MAX_DEVICE_TOP_K
from spectune.runtime.shape import ShapeHistory

FlashAttention = Literal["on", "off", "auto"]
_DEVICE_TOP_K = MAX_DEVICE_TOP_K + 16
"""A device may break a tie at the end of its list either way, so that is kept out of reach."""


class LlamaContext(Decoder):
    def __init__(
        self,
        weights: Weights,
        *,
        size: int,
        threads: int,
        flash_attention: FlashAttention = "auto",
        batch_size: int = 512,
        slots: int = 1,
        shared_tokens: int | None = None,
        trees: bool = False,
        cache_types: tuple[str, str] = ("f16", "f16"),
        snapshots: int = 0,
        backend_sampling: bool = False,
        retention: Retention = DEFAULT_RETENTION,
        extra_params: Mapping[str, float] | None = None,
    ) -> None:
        """`shared_tokens` is the size of the target's vocabulary, when this model drafts for it."""
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = size
        params.n_batch = batch_size
        params.n_ubatch = batch_size
        params.n_outputs_max = min(MAX_DRAFT_TOKENS + 1, batch_size)
        # llama.cpp sets a row of logits aside for each sequence id, so the rows limit the ids.
        can_fork = trees and not weights.is_recurrent  # A recurrent state cannot.
        params.n_seq_max = max(slots, params.n_outputs_max) if can_fork else slots
        if not can_replay(weights):
            params.n_rs_seq = max(0, min(snapshots, size - 2, batch_size - 2))
        params.n_threads = threads
        params.n_threads_batch = threads
        params.flash_attn_type = FLASH_ATTENTION[flash_attention]
        params.type_k, params.type_v = map(library.tensor_type, cache_types)
        params.kv_unified = True
        params.no_perf = True
        params.op_offload = not weights.instructions  # A GPU would take only the wide passes.
        params.swa_full = retention.swa_full
        for name, value in (extra_params or {}).items():
            setattr(params, name, value)
        window = llama_cpp.llama_model_n_swa(weights.handle)
        wanted_ids = params.n_seq_max
        params.n_seq_max = free_sequences(params, window, slots)

        self._is_drafter = shared_tokens is not None
        vocabulary_size = weights.vocabulary.size
        top_k = CONFIDENCE_TOKENS if self._is_drafter else _DEVICE_TOP_K
        make_outputs = partial(
            Outputs,
            vocabulary_size=vocabulary_size,
            row_size=min(vocabulary_size, shared_tokens or vocabulary_size),
            top_k=top_k if backend_sampling else None,
            slots=slots,
        )
        handle, self.outputs, skips_idle_cells = open_with_outputs(weights, params, make_outputs)
        lacks_ids = params.n_seq_max < wanted_ids
        self.prefers_empty_slots = lacks_ids or not skips_idle_cells
        self.weights = weights
        self.params = params
        self.size: int = min(size, llama_cpp.llama_n_ctx(handle))
        self.batch_size: int = llama_cpp.llama_n_batch(handle)
        self.retention = retention if window or weights.is_recurrent else NO_CHECKPOINTS
        self.max_rows: int = ROWS_A_SLOT if self.outputs.is_on_device else params.n_outputs_max
        self.is_async = weights.is_on_gpu
        self.is_recurrent = weights.is_recurrent
        self.repeats = 0
        self.cached: list[list[int]] = [[] for _ in range(slots)]
        self.cells = Cells(self.cached, window)
        self.handle = handle
        self._hidden: list[HiddenStates] = []
        self._batch = llama_cpp.llama_batch_init(self.batch_size, 0, params.n_seq_max)
        self._pools = ThreadPools(handle)
        self._pools.use(params.n_threads, params.n_threads_batch)
        self._rollback = self._make_rollback(window)
        self._positions = self._rollback.positions
        self._tiles = TileBatches(handle)
        self.close = weights.closer(self._free)
        self._blocks = Blocks.of(handle, has_window=bool(window))
        self.has_blocks = self._blocks is not None
        self._rest_flags = PARTIAL if self.has_blocks else 0
        self._branches = Branches(
            llama_cpp.llama_get_memory(handle),
            range(slots, params.n_seq_max),
            self.cached if lacks_ids else [],
            keeps_prefixes=self.has_blocks and not window,
        )
        self._shapes = ShapeHistory()
        self._running: list[Feed] = []
        self._spans: list[Span] = []
        self.checkpoints = self._rollback.checkpoints
        if weights.placement.workers and not weights.is_dry_run:
            rpc.rehearse(handle, self.max_rows)
        self.can_roll_back = weights.is_dry_run or self._probe_rollback()

    @property
    def branches(self) -> int:
        return self._branches.most

    def tap(self, taps: tuple[int, ...], kept_tokens: int = KEPT_TOKENS) -> HiddenStates:
        """Keeps those hidden states from now on. `can_tap` must hold for each."""
        hidden = HiddenStates(
            self.handle, slots=len(self.cached), taps=taps, kept_tokens=kept_tokens
        )
        self._hidden.append(hidden)
        return hidden

    def keep(self, slot: int, count: int) -> None:
        cached = self.cached[slot]
        if count >= len(cached):
            return
        count = whole_tiles(cached, count)
        feed_start = self._rollback.starts.get(slot, count)
        remaining = self._rollback.rewind(slot, count) if count else self._rollback.clear(slot)
        accepted = cached[remaining:count]
        if accepted and remaining == feed_start:
            # It went back to before the draft. The hidden states of what was accepted still hold.
            self._truncate(slot, count)
            del cached[remaining:]
            self._decode_again(slot, accepted)
        else:
            self._truncate(slot, remaining)

    def follow(self, slot: int, node: int) -> None:
        nodes, path = self._branches.follow(slot, node)
        start = len(self.cached[slot]) - nodes
        tree = self.cached[slot][start:]
        self.cached[slot][start:] = [tree[index] for index in path]
        for hidden in self._hidden:
            hidden.follow(slot, len(tree), path)

    def floor(self, slot: int, *, once_saved: bool = False) -> int:
        return self._rollback.floor(slot, once_saved=once_saved)

    def checkpoint(self, slot: int, is_opening: bool) -> None:
        self._rollback.checkpoint(slot, is_opening)

    def copy(self, source: int, slot: int, count: int) -> None:
        self._branches.release()  # After a fault, a branch may still have this slot's id.
        self.keep(slot, 0)
        if not self._rollback.copy(source, slot):
            self._rollback.clear(slot)
            return
        self.cached[slot] += self.cached[source]
        for hidden in self._hidden:
            hidden.slots[slot] += hidden.slots[source]
        self.keep(slot, count)
        if not self._rollback.detach(slot):
            self.keep(slot, 0)
        self.cells.note_copy(source, slot)

    def state_bytes(self, slot: int) -> int:
        return self._rollback.state_bytes(slot)

    def save(self, slot: int) -> bytearray:
        return self._rollback.save(slot)

    def load(
        self, slot: int, tokens: list[int], state: bytearray, checkpoints: Sequence[Checkpoint] = ()
    ) -> None:
        self._branches.release()
        self.keep(slot, 0)
        self._load(slot, tokens, state, checkpoints, flags=0)

    def save_block(self, slot: int, start: int, end: int) -> bytearray:
        assert self._blocks
        lender = self.params.n_seq_max - 1
        if lender < len(self.cached):  # There is no spare id.
            lender = self.cached.index(min(self.cached, key=len))
        first, stop = (self._positions.after(slot, count) for count in (start, end))
        return self._blocks.save(slot, first, stop, lender=lender)

    def rest_bytes(self, slot: int) -> int:
        return self._rollback.state_bytes(slot, self._rest_flags)

    def save_rest(self, slot: int) -> bytearray:
        return self._rollback.save(slot, self._rest_flags)

    def begin_load(self, slot: int, source: int, count: int) -> None:
        self._branches.release()
        if not (self._blocks and count):
            self.keep(slot, 0)
            return
        self._blocks.park(source, self._positions.after(source, count))
        self._rollback.clear(slot)
        self._blocks.unpark(slot)
        if source == slot:
            self._truncate(slot, count)
        else:
            self._truncate(slot, 0)
            self.cached[slot] += self.cached[source][:count]
            self.cells.note_copy(source, slot)
        for hidden in self._hidden:
            hidden.slots[slot].clear()

    def load_block(self, slot: int, tokens: list[int], data: bytearray) -> bool:
        if not (self._blocks and self._blocks.load(slot, data)):
            return False
        self.cached[slot] += tokens
        return True

    def load_rest(
        self, slot: int, tokens: list[int], rest: bytearray, checkpoints: Sequence[Checkpoint]
    ) -> None:
        self._load(slot, tokens, rest, checkpoints, flags=self._rest_flags)

    def want_whole_rows(self, slot: int, is_whole: bool) -> None:
        self.outputs.want_whole(self.handle, slot, is_whole)

    def launch(self, feeds: list[Feed]) -> None:
        width = sum([len(feed.tokens) for feed in feeds if not feed.tile])
        if width > self.batch_size:  # llama.cpp would abort the process.
            raise DecodeError(f"A batch of {width} tokens is over the limit of {self.batch_size}.")
        if not self._is_drafter:
            self._check_ids(feeds)
        if not self._rollback.make_room(feeds):
            self._fail(feeds, "The sliding window could not be moved")
        self._rollback.launch(feeds, self._start)

    def collect(self) -> list[list[Row]]:
        counts = [feed.rows for feed in self._running]
        self._wait()
        if not any(counts):
            return [[] for _ in counts]
        rows = iter(self.outputs.read(self.handle, self._spans))
        return [list(islice(rows, count)) for count in counts]

    def set_threads(self, threads: int) -> None:
        self._pools.use(threads, threads)

    def _load(
        self,
        slot: int,
        tokens: list[int],
        state: bytearray,
        checkpoints: Sequence[Checkpoint],
        *,
        flags: int,
    ) -> None:
        if self._rollback.load(slot, state, flags):
            self.cached[slot][:] = tokens
            self.checkpoints[slot][:] = checkpoints
        else:
            self._truncate(slot, self._rollback.clear(slot))

    def _make_rollback(self, window: int) -> Rollback:
        if can_replay(self.weights):
            return ReplayRollback(self.handle, self.cached, self.weights, drafts=self._is_drafter)
        if self.is_recurrent:
            return StateRollback(self.handle, self.cached, drafts=self._is_drafter)
        if window:
            cells = window_cells(self.params, window, len(self.cached))
            return WindowRollback(self.handle, self.cached, cells, drafts=self._is_drafter)
        return Rollback(self.handle, self.cached)

    def _decode_again(self, slot: int, tokens: list[int]) -> None:
        """Decodes tokens whose hidden states are kept already, and so records none."""
        all_hidden = self._hidden
        self._hidden = []
        try:
            self._start([Feed(slot, tokens, 0)])
            self._wait()
        finally:
            self._hidden = all_hidden
            if not self.cached[slot]:  # A failed pass has emptied the slot.
                for hidden in all_hidden:
                    hidden.slots[slot].clear()

    def _free(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        self._rollback.close()
        llama_cpp.llama_free(self.handle)
        self._pools.close()
        self.outputs.close()

    def _check_ids(self, feeds: list[Feed]) -> None:
        size = self.weights.vocabulary.size
        for feed in feeds:
            for token in feed.tokens:
                if not (0 <= token < size or feed.tile):
                    raise DecodeError(f"Token {token} is outside the vocabulary of {size} tokens.")

    def _start(self, feeds: list[Feed]) -> None:
        self._wait()
        self._branches.begin(feeds)
        native.select(self.weights.instructions)
        for feed in feeds:
            if feed.tile:
                self._prefill_tile(feed, feed.tile.start)
        if texts := [feed for feed in feeds if not feed.tile]:
            self._start_texts(texts)
        self.repeats = self._shapes.note(shape_of(feeds))
        self._running = feeds

    def _start_texts(self, feeds: list[Feed]) -> None:
        self._fill_batch(feeds)
        for hidden in self._hidden:
            hidden.prepare(feeds)
        if status := llama_cpp.llama_decode(self.handle, self._batch):
            self._fail(feeds, f"llama_decode returned {status}")
        for feed in feeds:
            self.cached[feed.slot] += feed.tokens  # For a tree, `follow` puts this right.

    def _prefill_tile(self, feed: Feed, tile_start: int) -> None:
        """A head was taught on text, so it starts afresh after an image."""
        for hidden in self._hidden:
            hidden.prepare([feed])
            hidden.slots[feed.slot].clear()
        status = self._tiles.decode(
            feed,
            cached_tokens=len(self.cached[feed.slot]),
            tile_position=self._positions.after(feed.slot, tile_start),
        )
        if status:
            self._fail([feed], f"llama_decode returned {status} for an image")
        self.cached[feed.slot] += feed.tokens

    def _fail(self, feeds: list[Feed], what: str) -> NoReturn:
        """Part of a failed batch may have been cached, so nothing in these slots is trusted."""
        self._branches.release()
        for feed in feeds:
            self._truncate(feed.slot, self._rollback.clear(feed.slot))
        raise DecodeError(f"{what}: {library.take_error()}")

    def _wait(self) -> None:
        feeds = self._running
        if not feeds:
            return
        self._running = []
        llama_cpp.llama_synchronize(self.handle)
        for hidden in self._hidden:
            if texts := [feed for feed in feeds if not feed.tile]:
                hidden.record(texts)

    def _truncate(self, slot: int, count: int) -> None:
        for hidden in self._hidden:
            hidden.drop(slot, len(self.cached[slot]) - count)
        del self.cached[slot][count:]
        self.cells.note_cut(slot)
        self._tiles.forget(slot)
        self._positions.note_cut(slot)
        self._branches.note_cut(slot, self._positions.after(slot, count))

    def _fill_batch(self, feeds: list[Feed]) -> None:
        # Each read of a ctypes field makes an object, so they are read outside the loop.
        batch = self._batch
        tokens = batch.token
        positions = batch.pos
        sequence_counts = batch.n_seq_id
        sequence_ids = batch.seq_id
        wants_logits = batch.logits
        vocabulary_size = self.weights.vocabulary.size
        index = 0
        self._spans = []
        for feed in feeds:
            first_row = index + len(feed.tokens) - feed.rows
            next_position = self._positions.after(feed.slot, len(self.cached[feed.slot]))
            places = self._branches.place(feed, next_position)
            for token, (position, sequences) in zip(feed.tokens, places, strict=True):
                # Only a draft model meets an unknown id: one of the target's padding tokens.
                tokens[index] = token if token < vocabulary_size else 0
                positions[index] = position
                sequence_counts[index] = len(sequences)
                ids = sequence_ids[index]
                for offset, sequence in enumerate(sequences):
                    ids[offset] = sequence
                wants_logits[index] = index >= first_row
                index += 1
            if feed.rows:
                self._spans.append(Span(first_row, feed.rows, places[0].sequences))
        batch.n_tokens = index

    def _probe_rollback(self) -> bool:
        """Rolls back part of a draft. This first pass also brings the weights into RAM."""
        self.decode([Feed(0, [0, 0], 2)])
        self.decode([Feed(0, [0, 0], 2)])
        wanted = 2 if self._is_drafter else 3
        self.keep(0, wanted)
        can_roll_back = len(self.cached[0]) == wanted
        self.keep(0, 0)
        return can_roll_back
