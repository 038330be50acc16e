"""Gives a target the drafters that the settings allow."""

from spectune.runtime.drafters import Drafter
from spectune.runtime.drafters.grammar import GrammarDrafter
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.engine import Engine
from spectune.runtime.llama.context import LlamaContext
from spectune.runtime.step import DrafterName
from spectune.tuner.config import Config


def make_engine(
    config: Config, target: LlamaContext, model: Drafter | None, ram_bytes: float
) -> Engine:
    drafters: dict[DrafterName, Drafter] = {}
    if model and target.can_roll_back:
        drafters["model"] = model
    if config.is_adaptive and target.can_roll_back:
        drafters["suffix"] = SuffixDrafter(config.memory_tokens)
        drafters["grammar"] = GrammarDrafter()
    return Engine(target, target.weights.vocabulary, drafters, ram_bytes=ram_bytes)
