"""Records what replay needs from real models: their answers, their proposals and their costs."""

import itertools
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.draft import Draft, DraftToken, Pass
from spectune.runtime.drafters import Drafter, Query, Traits
from spectune.runtime.drafters.recycled import RUNNERS_UP
from spectune.runtime.engine.engine import Engine
from spectune.runtime.engine.pipeline import Pipeline
from spectune.runtime.errors import ConfigError
from spectune.runtime.model import Feed, Row
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling.logits import CONFIDENCE_TOKENS
from spectune.runtime.sampling.sampler import Sampler
from spectune.runtime.sampling.sequence import Sequence
from spectune.runtime.sampling_params import Sampling
from spectune.runtime.shape import SETTLED
from spectune.runtime.step import Step
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import RequestConfig
from spectune.tuner.loading.calibration import fill, time_pass
from spectune.tuner.loading.models import Models
from spectune.tuner.policy.drafting.rules import NoDraft
from spectune.tuner.tools.bench.prompts import Conversation
from spectune.tuner.tools.traces import Choices, CostTable, Trace

_WIDTHS = [*range(1, 18), 20, 24, 32, 48, 64]
_BULK_TOKENS = 256
_MIN_RECORDED_SHARE = 0.005


class _Witness(Drafter):
    """Writes down the target's likeliest tokens, and drafts nothing."""

    name = "witness"
    traits = Traits(needs_logits=True)

    def __init__(self) -> None:
        self.choices: list[Choices] = []

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        return [None] * len(queries)

    def observe_logits(self, sequence: Sequence, known: int, draft: Draft, rows: list[Row]) -> None:
        self.choices += [_rounded(row.likeliest(RUNNERS_UP)) for row in rows]


def record_traces(models: Models, conversation: Conversation, max_tokens: int) -> Iterator[Trace]:
    """One for each turn. A sampled answer is seeded by its prompt, so it can be recorded again."""
    composer = Composer(RequestConfig(), models.target.weights)
    messages, max_tokens = conversation.messages, conversation.max_tokens or max_tokens
    for number, turn in enumerate([conversation.prompt, *conversation.follow_ups]):
        if number:
            messages.append({"role": "user", "content": turn})
        sampling = Sampling(conversation.temperature, seed=zlib.crc32(turn.encode()))
        trace = _record(models, Request(tuple(composer.prompt(messages)), max_tokens, sampling))
        messages.append({"role": "assistant", "content": trace.text})
        yield trace.model_copy(update={"task": conversation.task, "prompt": turn})


def _record(models: Models, request: Request) -> Trace:
    witness = _Witness()
    engine = Engine(models.target, models.target.weights.vocabulary, [witness])
    engine.add(request)
    steps: list[Step] = []
    pipeline = Pipeline(engine, lambda _: Plan("off", NoDraft()), steps.append)
    while engine.sequences:
        pipeline.step()
    output: list[int] = []
    text = ""
    for step in steps:
        step.raise_failure()
        output += step.rounds[0].tokens
        text += step.rounds[0].text
    plain, coupled = _draft_choices(models.draft, request, output) if models.draft else ([], [])
    return Trace(
        text=text,
        max_tokens=request.max_tokens,
        temperature=request.sampling.temperature,
        prompt_tokens=list(request.prompt),
        output_tokens=output,
        draft_tokens=[each[0][0] for each in plain],
        draft_confidence=[each[0][1] for each in plain],
        target_choices=witness.choices,
        draft_choices=plain,
        coupled_choices=coupled,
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
    changes: defaultdict[LlamaContext, list[list[float]]] = defaultdict(list)
    for width in tqdm(_WIDTHS * rounds, desc="Timing passes", unit="width"):
        # Every figure is read against width 1, so that gets a timing beside each of the others.
        for context, each in itertools.product(contexts, (width, 1)):
            # A device's passes are quick, so there a shape can be repeated until it has settled.
            *early, last = (time_pass(context, each) for _ in range(1 + SETTLED * context.is_async))
            timings[context, each].append(last)
            if early and width > 1:
                changes[context].append([seconds - last for seconds in early])

    def curve(context: LlamaContext) -> dict[int, float]:
        return {each: round(statistics.median(timings[context, each]) * 1e3, 3) for each in _WIDTHS}

    def change(context: LlamaContext) -> tuple[float, float]:
        first, second = np.median(changes[context] or [[0, 0]], axis=0).clip(0) * 1e3
        return round(float(first), 3), round(float(second), 3)

    names = " and ".join(f"{each.weights.path.name} on {each.weights.device}" for each in contexts)
    table = CostTable(about=f"Measured: {names}, depth {depth}.", verify_ms=curve(target))
    table.verify_change_ms, table.is_async = change(target), target.is_async
    if draft:
        bulk = min(_BULK_TOKENS, draft.batch_size)
        seconds = statistics.median(time_pass(draft, bulk, rows=1) for _ in range(rounds))
        table.draft_ms, table.draft_change_ms = curve(draft), change(draft)
        table.draft_prefill_ms_per_token = round(seconds / bulk * 1e3, 4)
    return table


def _draft_choices(
    draft: LlamaContext, request: Request, output: list[int]
) -> tuple[list[Choices], list[Choices]]:
    """At each output token, given the true ones before it: plain, and with the target's noise."""
    text, sampler = [*request.prompt, *output[:-1]], Sampler(request.sampling)
    if len(text) > draft.size:
        raise ConfigError(f"An answer ran to {len(text)} tokens, beyond the draft's context (-cd).")
    plain, coupled = list[Choices](), list[Choices]()
    draft.keep(0, 0)
    for start in range(0, len(text), draft.max_rows):
        chunk = text[start : start + draft.max_rows]
        wanted = min(len(chunk), max(0, start + len(chunk) - len(request.prompt) + 1))
        for row in draft.decode([Feed(0, chunk, wanted)])[0]:
            if best := row.proposal("", sampler, len(request.prompt) + len(plain)).coupled:
                choices = best, *best.alternatives
                coupled.append(_rounded([(each.token, each.confidence) for each in choices]))
            plain.append(_rounded(row.likeliest(CONFIDENCE_TOKENS)))
    return plain, coupled


def _rounded(choices: Choices) -> Choices:
    return [(token, round(share, 4)) for token, share in choices if share >= _MIN_RECORDED_SHARE]
