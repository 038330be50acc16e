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
from spectune.tuner.config import Config
from spectune.tuner.loading.calibration import fill, time_pass
from spectune.tuner.loading.models import Models
from spectune.tuner.policy.drafting.rules import NoDraft
from spectune.tuner.tools.bench.prompts import Conversation
from spectune.tuner.tools.traces import Choices, CostTable, Trace

_WIDTHS = [*range(1, 18), 20, 24, 32, 48, 64]
_BULK_TOKENS = 256
_MIN_RECORDED_SHARE = 0.005


class _LogitRecorder(Drafter):
    """Writes down the target's likeliest tokens, and drafts nothing."""

    name = "witness"
    traits = Traits(needs_logits=True)

    def __init__(self) -> None:
        self.choices: list[Choices] = []

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        return [None] * len(queries)

    def observe_logits(self, sequence: Sequence, known: int, draft: Draft, rows: list[Row]) -> None:
        self.choices += [_rounded(row.likeliest(RUNNERS_UP)) for row in rows]


def record_traces(
    models: Models, conversation: Conversation, max_tokens: int, temperature: float = 0.0
) -> Iterator[Trace]:
    """Yields a trace for each turn. The conversation's own limit and temperature come first.

    A sampled answer is seeded by its prompt, so it can be recorded again.
    """
    composer = Composer(Config(), models.target.weights)
    messages = conversation.messages
    max_tokens = conversation.max_tokens or max_tokens
    if conversation.temperature is not None:
        temperature = conversation.temperature
    for number, turn in enumerate([conversation.prompt, *conversation.follow_ups]):
        if number:
            messages.append({"role": "user", "content": turn})
        sampling = Sampling(temperature, seed=zlib.crc32(turn.encode()))
        request = Request(tuple(composer.prompt(messages)), max_tokens, sampling)
        trace = _record(models, request)
        messages.append({"role": "assistant", "content": trace.text})
        yield trace.model_copy(update={"task": conversation.task, "prompt": turn})


def _record(models: Models, request: Request) -> Trace:
    recorder = _LogitRecorder()
    engine = Engine(models.target, models.target.weights.vocabulary, [recorder])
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
    plain: list[Choices] = []
    coupled: list[Choices] = []
    if models.draft:
        plain, coupled = _draft_choices(models.draft, request, output)
    likeliest = [choices[0] for choices in plain]
    return Trace(
        text=text,
        max_tokens=request.max_tokens,
        temperature=request.sampling.temperature,
        prompt_tokens=list(request.prompt),
        output_tokens=output,
        draft_tokens=[token for token, _ in likeliest],
        draft_confidence=[confidence for _, confidence in likeliest],
        target_choices=recorder.choices,
        draft_choices=plain,
        coupled_choices=coupled,
    )


class _PassTimings:
    """The times of each model's passes, by batch width."""

    def __init__(self) -> None:
        self._seconds: defaultdict[tuple[LlamaContext, int], list[float]] = defaultdict(list)
        self._change_seconds: defaultdict[LlamaContext, list[list[float]]] = defaultdict(list)

    def measure(self, contexts: list[LlamaContext], width: int) -> None:
        # Every figure is read against width 1, so that gets a timing beside each of the others.
        for context, timed_width in itertools.product(contexts, (width, 1)):
            # A device's passes are quick, so there a shape can be repeated until it has settled.
            passes = 1 + SETTLED if context.is_async else 1
            *early, settled = (time_pass(context, timed_width) for _ in range(passes))
            self._seconds[context, timed_width].append(settled)
            if early and width > 1:
                self._change_seconds[context].append([seconds - settled for seconds in early])

    def curve_ms(self, context: LlamaContext) -> dict[int, float]:
        return {
            width: round(statistics.median(self._seconds[context, width]) * 1e3, 3)
            for width in _WIDTHS
        }

    def change_ms(self, context: LlamaContext) -> tuple[float, float]:
        """Returns what a change of shape adds to its first pass, and to its second."""
        samples = self._change_seconds[context] or [[0, 0]]
        first, second = np.median(samples, axis=0).clip(0) * 1e3
        return round(float(first), 3), round(float(second), 3)


def measure_costs(models: Models, depth: int, rounds: int) -> CostTable:
    """Returns the median of each width's timings. Widths take turns, so they share the noise."""
    target = models.target
    draft = models.draft
    contexts = [context for context in (target, draft) if context]
    if not target.can_roll_back:
        raise ConfigError(f"{target.weights.path} cannot roll back, so it has no cost curve.")
    if depth + _BULK_TOKENS > min(context.size for context in contexts):
        raise ConfigError(f"--depth {depth} needs a context of {depth + _BULK_TOKENS}: raise -c.")

    for context in contexts:
        fill(context, depth)
    timings = _PassTimings()
    for width in tqdm(_WIDTHS * rounds, desc="Timing passes", unit="width"):
        timings.measure(contexts, width)

    names = " and ".join(
        f"{context.weights.path.name} on {context.weights.device}" for context in contexts
    )
    about = f"Measured: {names}, depth {depth}."
    table = CostTable(about=about, verify_ms=timings.curve_ms(target))
    table.verify_change_ms = timings.change_ms(target)
    table.is_async = target.is_async
    if draft:
        bulk_tokens = min(_BULK_TOKENS, draft.batch_size)
        seconds = statistics.median(time_pass(draft, bulk_tokens, rows=1) for _ in range(rounds))
        table.draft_ms = timings.curve_ms(draft)
        table.draft_change_ms = timings.change_ms(draft)
        table.draft_prefill_ms_per_token = round(seconds / bulk_tokens * 1e3, 4)
    return table


def _draft_choices(
    draft: LlamaContext, request: Request, output: list[int]
) -> tuple[list[Choices], list[Choices]]:
    """Returns the draft model's choices at each output token, given the true tokens before it.

    The first list has its plain choices, and the second has those with the target's noise.
    """
    tokens = [*request.prompt, *output[:-1]]
    sampler = Sampler(request.sampling)
    if len(tokens) > draft.size:
        raise ConfigError(
            f"An answer ran to {len(tokens)} tokens, beyond the draft's context (-cd)."
        )
    plain: list[Choices] = []
    coupled: list[Choices] = []
    draft.keep(0, 0)
    for start in range(0, len(tokens), draft.max_rows):
        chunk = tokens[start : start + draft.max_rows]
        wanted_rows = min(len(chunk), max(0, start + len(chunk) - len(request.prompt) + 1))
        for row in draft.decode([Feed(0, chunk, wanted_rows)])[0]:
            position = len(request.prompt) + len(plain)
            best = row.proposal("", sampler, position).coupled
            if best:
                choices = best, *best.alternatives
                coupled.append(_rounded([(choice.token, choice.confidence) for choice in choices]))
            plain.append(_rounded(row.likeliest(CONFIDENCE_TOKENS)))
    return plain, coupled


def _rounded(choices: Choices) -> Choices:
    return [(token, round(share, 4)) for token, share in choices if share >= _MIN_RECORDED_SHARE]
