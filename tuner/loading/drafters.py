"""The drafters that there are, and when each is loaded. A new one gets a line in `DRAFTERS`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from spectune.runtime.datastore import Datastore
from spectune.runtime.drafters import Drafter
from spectune.runtime.drafters.datastore import DatastoreDrafter
from spectune.runtime.drafters.grammar import GrammarDrafter
from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.drafters.mtp import MtpDrafter
from spectune.runtime.drafters.recycled import RecycledDrafter
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.errors import ConfigError
from spectune.runtime.model import Context
from spectune.tuner.config import TunerConfig

if TYPE_CHECKING:  # Replay needs no llama.cpp.
    from spectune.runtime.llama.head import Head


@dataclass(frozen=True, slots=True)
class Parts:
    """What drafters are made from."""

    config: TunerConfig
    clock: Callable[[], float] = time.perf_counter
    draft: Context | None = None
    draft_ram_bytes: float = 0
    head: "Head | None" = None
    store: Datastore | None = None


def _model(parts: Parts) -> Drafter | None:
    if not parts.draft:
        return None
    return ModelDrafter(parts.draft, parts.clock, parts.config.probe_tokens, parts.draft_ram_bytes)


def _mtp(parts: Parts) -> Drafter | None:
    if not parts.head:
        return None
    drafter = MtpDrafter(parts.head, parts.clock, parts.config.probe_tokens)
    if not parts.draft:  # Metrics and saved state have always known a lone head by this label.
        drafter.name = ModelDrafter.name
    return drafter


def _datastore(parts: Parts) -> Drafter | None:
    if not parts.store:
        return None
    config = parts.config
    limits = config.datastore_max_matches, config.datastore_continuation_tokens
    return DatastoreDrafter(parts.store, *limits, config.datastore_max_draft_tokens)


DRAFTERS: dict[str, Callable[[Parts], Drafter | None]] = {
    ModelDrafter.name: _model,
    MtpDrafter.name: _mtp,
    SuffixDrafter.name: lambda parts: SuffixDrafter(parts.config.memory_tokens),
    GrammarDrafter.name: lambda parts: GrammarDrafter(),
    RecycledDrafter.name: lambda parts: RecycledDrafter() if parts.config.recycle else None,
    DatastoreDrafter.name: _datastore,
}


def make_drafters(parts: Parts) -> list[Drafter]:
    """Only the adaptive arm can use one that runs no model."""
    drafters = filter(None, (make(parts) for make in DRAFTERS.values()))
    return [each for each in drafters if each.traits.runs_model or parts.config.is_adaptive]


def open_datastore(config: TunerConfig) -> Datastore | None:
    if config.datastore and not config.is_adaptive:
        raise ConfigError("Only the adaptive arm reads --datastore: drop --no-tune and --arms.")
    return Datastore.open(config.datastore) if config.datastore else None
