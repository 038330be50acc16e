"""The drafters that there are, and when each is loaded. A new one gets a line in `DRAFTERS`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from spectune.runtime.drafters import Drafter
from spectune.runtime.drafters.autoregressive import AutoregressiveDrafter
from spectune.runtime.drafters.block import BlockDrafter
from spectune.runtime.drafters.datastore import Datastore
from spectune.runtime.drafters.datastore.drafter import DatastoreDrafter
from spectune.runtime.drafters.grammar import GrammarDrafter
from spectune.runtime.drafters.learned.drafter import LearnedDrafter
from spectune.runtime.drafters.lookahead import LookaheadDrafter
from spectune.runtime.drafters.model import RECENT_TOKENS, ModelDrafter
from spectune.runtime.drafters.recycled import RecycledDrafter
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.errors import ConfigError
from spectune.runtime.model import Context
from spectune.tuner.config import TunerConfig

if TYPE_CHECKING:  # Replay needs no llama.cpp.
    from spectune.runtime.backends.llama.heads.autoregressive import AutoregressiveHead
    from spectune.runtime.backends.llama.heads.block import BlockHead
    from spectune.runtime.drafters.learned.head import LearnedHead

_RECENT_TOKENS_ON_GPU = 2048
"""A GPU reads so many in a few of the target's passes."""


@dataclass(frozen=True, slots=True)
class Parts:
    """Holds what drafters are made from."""

    config: TunerConfig
    clock: Callable[[], float] = time.perf_counter
    draft: Context | None = None
    head: "AutoregressiveHead | BlockHead | None" = None
    learned: "LearnedHead | None" = None
    store: Datastore | None = None
    is_on_gpu: bool = False


def _model(parts: Parts) -> Drafter | None:
    if not parts.draft:
        return None
    recent_tokens = _RECENT_TOKENS_ON_GPU if parts.is_on_gpu else RECENT_TOKENS
    return ModelDrafter(parts.draft, parts.clock, parts.config.probe_tokens, recent_tokens)


def _autoregressive(kind: str, parts: Parts) -> Drafter | None:
    head = parts.head
    if not head or head.kind == "dflash" or head.kind != kind:
        return None
    drafter = AutoregressiveDrafter(head, parts.clock, parts.config.probe_tokens)
    if not parts.draft and head.weights is head.target.weights:
        # Metrics and saved state use this name for the target's own head when it drafts alone.
        drafter.name = ModelDrafter.name
    return drafter


def _block(parts: Parts) -> Drafter | None:
    if not parts.head or parts.head.kind != "dflash":
        return None
    return BlockDrafter(parts.head, parts.clock)


def _learned(parts: Parts) -> Drafter | None:
    return LearnedDrafter(parts.learned, parts.clock) if parts.learned else None


def _datastore(parts: Parts) -> Drafter | None:
    if not parts.store:
        return None
    config = parts.config
    return DatastoreDrafter(
        parts.store,
        max_matches=config.datastore_max_matches,
        continuation_tokens=config.datastore_continuation_tokens,
        max_draft_tokens=config.datastore_max_draft_tokens,
    )


def _lookahead(parts: Parts) -> Drafter | None:
    sizes = parts.config.pinned_lookahead
    return LookaheadDrafter(sizes) if sizes else None


DRAFTERS: dict[str, Callable[[Parts], Drafter | None]] = {
    ModelDrafter.name: _model,
    "mtp": partial(_autoregressive, "mtp"),
    "eagle3": partial(_autoregressive, "eagle3"),
    BlockDrafter.name: _block,
    LearnedDrafter.name: _learned,
    SuffixDrafter.name: lambda parts: SuffixDrafter(parts.config.memory_tokens),
    GrammarDrafter.name: lambda parts: GrammarDrafter(),
    RecycledDrafter.name: lambda parts: RecycledDrafter() if parts.config.recycle else None,
    DatastoreDrafter.name: _datastore,
    LookaheadDrafter.name: _lookahead,
}


def make_drafters(parts: Parts) -> list[Drafter]:
    """Returns the drafters to load. Of those that run no model, a fixed arm can use only one."""
    if lookahead := _lookahead(parts):
        return [lookahead]
    drafters = []
    for make_drafter in DRAFTERS.values():
        drafter = make_drafter(parts)
        if drafter and (drafter.traits.runs_model or parts.config.is_adaptive):
            drafters.append(drafter)
    if parts.config.has_fixed_ngram:  # Like llama-server, it remembers no earlier answers.
        drafters.append(SuffixDrafter(memory_tokens=0))
    return drafters


def open_datastore(config: TunerConfig) -> Datastore | None:
    if config.datastore and not config.is_adaptive:
        raise ConfigError("Only the adaptive arm reads --datastore: drop --no-tune and --arms.")
    return Datastore.open(config.datastore) if config.datastore else None
