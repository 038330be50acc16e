"""Records what replay needs from real models: their answers, their guesses and their costs."""

import statistics
from collections import defaultdict

from tqdm import tqdm

from spectune.bandit.shadow import Setting
from spectune.runtime.engine import MAX_DRAFT_TOKENS, Engine
from spectune.runtime.errors import ConfigError
from spectune.runtime.llama.context import LlamaContext
from spectune.runtime.model import Feed
from spectune.runtime.request import GREEDY, Request
from spectune.runtime.sampler import Sampler
from spectune.runtime.step import Guess, Plan
from spectune.tuner.arms import FixedRule
from spectune.tuner.bench.prompts import Prompt
from spectune.tuner.calibration import fill, time_pass
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import RequestConfig
from spectune.tuner.models import Models
from spectune.tuner.traces import CostTable, Trace

_WIDTHS = [*range(1, 18), 20, 24, 32]
_BULK_TOKENS = 256


def record_trace(models: Models, prompt: Prompt, max_tokens: int) -> Trace:
    composer = Composer(RequestConfig(), models.target.weights)
    tokens = composer.prompt([{"role": "user", "content": prompt.prompt}])
    engine = Engine(models.target, models.target.weights.vocabulary, {})
    engine.add(Request(tuple(tokens), max_tokens, GREEDY))
    plan, output, text = Plan("off", FixedRule(Setting())), list[int](), ""
    while engine.sequences:
        (round_,) = engine.step(plan).rounds
        output += round_.tokens
        text += round_.text
    guesses = _guesses(models.draft, tokens, output) if models.draft else []
    return Trace(
        task=prompt.task,
        prompt=prompt.prompt,
        text=text,
        max_tokens=max_tokens,
        prompt_tokens=tokens,
        output_tokens=output,
        draft_tokens=[each.token for each in guesses],
        draft_confidence=[round(each.confidence, 4) for each in guesses],
    )


def measure_costs(models: Models, depth: int, rounds: int) -> CostTable:
    """The median of each width's timings. The widths take turns, so they share the noise."""
    target, draft = models.target, models.draft
    contexts = [each for each in (target, draft) if each]
    if not target.can_roll_back:
        raise ConfigError(f"{target.weights.path} cannot roll back, so it has no cost curve.")
    if depth + _BULK_TOKENS > min(each.size for each in contexts):
        raise ConfigError(f"--depth {depth} needs a context of {depth + _BULK_TOKENS}: raise -c.")
    for context in contexts:
        fill(context, depth)
    timings: defaultdict[tuple[LlamaContext, int], list[float]] = defaultdict(list)
    for width in tqdm(_WIDTHS * rounds, desc="Timing passes", unit="width"):
        # Every figure is read against width 1, so that gets a timing beside each of the others.
        for context in contexts:
            timings[context, width].append(time_pass(context, width))
            timings[context, 1].append(time_pass(context, 1))

    def curve(context: LlamaContext) -> dict[int, float]:
        return {each: round(statistics.median(timings[context, each]) * 1e3, 3) for each in _WIDTHS}

    names = " and ".join(f"{each.weights.path.name} on {each.weights.device}" for each in contexts)
    table = CostTable(about=f"Measured: {names}, depth {depth}.", verify_ms=curve(target))
    if draft:
        bulk = min(_BULK_TOKENS, draft.batch_size)
        seconds = statistics.median(time_pass(draft, bulk, rows=1) for _ in range(rounds))
        table.draft_ms = curve(draft)
        table.draft_prefill_ms_per_token = round(seconds / bulk * 1e3, 4)
    return table


def _guesses(draft: LlamaContext, prompt: list[int], output: list[int]) -> list[Guess]:
    """The draft model's guess at each output token, given the true ones before it."""
    text, sampler, guesses = prompt + output[:-1], Sampler(GREEDY), list[Guess]()
    if len(text) > draft.size:
        raise ConfigError(f"An answer ran to {len(text)} tokens, beyond the draft's context (-cd).")
    draft.keep(0, 0)
    for start in range(0, len(text), MAX_DRAFT_TOKENS):
        chunk = text[start : start + MAX_DRAFT_TOKENS]
        wanted = min(len(chunk), max(0, start + len(chunk) - len(prompt) + 1))
        (rows,) = draft.decode([Feed(0, chunk, wanted)])
        guesses += [row.guess(sampler, 0) for row in rows]
    return guesses
