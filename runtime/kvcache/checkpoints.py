"""The places in a prompt at which a later one is likely to part from it: each gets a checkpoint."""

import re
from typing import NamedTuple

from spectune.runtime.model import Context, Vocabulary
from spectune.runtime.retention import TAIL_TOKENS

_NEAR_TOKENS = 32
"""Prefilling so many again costs about as much as the pass that a checkpoint adds."""
_MIN_OPENING_TOKENS = 256
"""Some templates put a short message of their own before the system prompt."""
_BAR = "(\\||\N{FULLWIDTH VERTICAL LINE})"
_MARKER = re.compile(f"(<{_BAR}.*{_BAR}>)?".encode())
"""A control token has no text, except in formats whose answers are parsed by theirs."""


class Landmark(NamedTuple):
    tokens: int
    is_opening: bool = False


def landmarks(
    context: Context, slot: int, prompt: list[int], vocabulary: Vocabulary, fork: int
) -> list[Landmark]:
    """Those in the part that the slot has yet to prefill, in order.

    `fork` is where this prompt parts from an earlier one, or 0.
    """
    if not context.retention.checkpoints:
        return []
    start, taken = len(context.cached[slot]), context.checkpoints[slot]
    newest = taken[-1].tokens if taken else 0
    markers = _markers(prompt, vocabulary)
    wanted = [
        Landmark(fork, is_opening=True),
        *_openings(prompt, vocabulary, markers),
        *_spaced(markers, newest, context.retention.spacing)[-context.retention.checkpoints :],
        *_ends(len(prompt), markers, context.batch_size),
    ]
    found: list[Landmark] = []
    for tokens, is_opening in sorted(each for each in wanted if start <= each.tokens < len(prompt)):
        if tokens - newest >= _NEAR_TOKENS:
            newest = start if tokens - start < _NEAR_TOKENS else tokens  # That saves a pass.
            found.append(Landmark(newest, is_opening))
        elif found and is_opening:
            found[-1] = Landmark(newest, is_opening)
    return found


def _markers(prompt: list[int], vocabulary: Vocabulary) -> list[int]:
    """The places of the tokens that chat templates put between messages."""
    kinds = {
        each
        for each in set(prompt)
        if vocabulary.is_end(each) or _MARKER.fullmatch(vocabulary.piece(each))
    }
    return [at for at, each in enumerate(prompt) if each in kinds]


def _openings(prompt: list[int], vocabulary: Vocabulary, markers: list[int]) -> list[Landmark]:
    """The system prompt's end. It may hold markers, and not every template ends it as a turn."""
    far = [at for at in markers if at >= _MIN_OPENING_TOKENS]
    ends = [at for at in markers if at >= _NEAR_TOKENS and vocabulary.is_end(prompt[at])]
    return [Landmark(at, is_opening=True) for at in (*far[:1], *ends[:1])]


def _spaced(markers: list[int], after: int, spacing: int) -> list[Landmark]:
    found = []
    for at in markers:
        if at - after >= max(spacing, _NEAR_TOKENS):
            found.append(Landmark(after := at))
    return found


def _ends(length: int, markers: list[int], batch_size: int) -> list[Landmark]:
    """The start of the last message, of the last batch, and of the answer's heading."""
    near = length - _NEAR_TOKENS
    tail = min([length - TAIL_TOKENS, *(at for at in markers if at > near)])
    message = max((at for at in markers if at <= near), default=0)
    return [Landmark(message), Landmark(length - TAIL_TOKENS - batch_size), Landmark(tail)]
