"""Gives a target the drafters that the settings allow."""

from typing import TYPE_CHECKING

from spectune.runtime.datastore import Datastore
from spectune.runtime.drafters import Drafter
from spectune.runtime.drafters.datastore import DatastoreDrafter
from spectune.runtime.drafters.grammar import GrammarDrafter
from spectune.runtime.drafters.recycled import RecycledDrafter
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.engine import Engine
from spectune.runtime.errors import ConfigError
from spectune.runtime.step import DrafterName
from spectune.tuner.config import TunerConfig

if TYPE_CHECKING:  # Replay needs no llama.cpp.
    from spectune.runtime.llama.context import LlamaContext


def make_engine(
    config: TunerConfig, target: "LlamaContext", model: Drafter | None, ram_bytes: float
) -> Engine:
    vocabulary, store = target.weights.vocabulary, open_datastore(config)
    if store:
        store.check_vocabulary(vocabulary)
    drafters = make_drafters(config, model, store) if target.can_roll_back else {}
    return Engine(target, vocabulary, drafters, ram_bytes=ram_bytes)


def open_datastore(config: TunerConfig) -> Datastore | None:
    if config.datastore and not config.is_adaptive:
        raise ConfigError("Only the adaptive arm reads --datastore: drop --no-tune and --arms.")
    return Datastore.open(config.datastore) if config.datastore else None


def make_drafters(
    config: TunerConfig, model: Drafter | None, store: Datastore | None
) -> dict[DrafterName, Drafter]:
    drafters: dict[DrafterName, Drafter] = {"model": model} if model else {}
    if config.is_adaptive:
        drafters |= {"suffix": SuffixDrafter(config.memory_tokens), "grammar": GrammarDrafter()}
        if config.recycle:
            drafters["recycled"] = RecycledDrafter()
        if store:
            limits = config.datastore_max_matches, config.datastore_continuation_tokens
            drafters["datastore"] = DatastoreDrafter(store, *limits)
    return drafters
