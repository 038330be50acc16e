"""Where in a prompt to take checkpoints: the positions at which a later one is likely to part."""

import re
from itertools import filterfalse
from typing import NamedTuple

from spectune.runtime.images import is_cell
from spectune.runtime.model import Context
from spectune.runtime.retention import TAIL_TOKENS
from spectune.runtime.sampling.sequence import Sequence

_NEAR_TOKENS = 32
"""Prefilling so many again costs about as much as the pass that a checkpoint adds."""
_MIN_OPENING_TOKENS = 256
"""Some templates put a short message of their own before the system prompt."""
_BAR = "(\\||\N{FULLWIDTH VERTICAL LINE})"
_MARKER = re.compile(f"(<{_BAR}.*{_BAR}>)?".encode())
"""A control token has no text, except in formats whose answers are parsed by theirs."""


class CheckpointPosition(NamedTuple):
    tokens: int
    is_opening: bool = False
    """Whether other conversations are likely to start from it, as from a system prompt."""


def checkpoint_positions(
    target: Context, sequence: Sequence, fork_position: int
) -> list[CheckpointPosition]:
    """Returns those in the part that the sequence has yet to prefill, in order.

    `fork_position` is where its prompt parts from an earlier one, or 0.
    """
    retention = target.retention
    if not retention.checkpoints:
        return []
    length = len(sequence.tokens)
    start = len(target.cached[sequence.slot])
    taken = target.checkpoints[sequence.slot]
    newest = taken[-1].tokens if taken else 0
    markers = _message_markers(sequence)
    wanted = [
        CheckpointPosition(fork_position, is_opening=True),
        *_system_prompt_ends(sequence, markers),
        *_spaced(markers, newest, retention.spacing)[-retention.checkpoints :],
        *_near_the_end(length, markers, target.batch_size),
    ]
    ahead = sorted(position for position in wanted if start <= position.tokens < length)
    return _without_neighbours(ahead, start, newest)


def _without_neighbours(
    positions: list[CheckpointPosition], start: int, newest: int
) -> list[CheckpointPosition]:
    """Of positions that lie close together, keeps the first."""
    kept: list[CheckpointPosition] = []
    for tokens, is_opening in positions:
        if tokens - newest >= _NEAR_TOKENS:
            newest = tokens
            if tokens - start < _NEAR_TOKENS:
                newest = start  # That saves a pass.
            kept.append(CheckpointPosition(newest, is_opening))
        elif kept and is_opening:
            kept[-1] = CheckpointPosition(newest, is_opening)
    return kept


def _message_markers(sequence: Sequence) -> list[int]:
    """Returns the positions of the tokens that chat templates put between messages."""
    vocabulary = sequence.vocabulary
    tokens = sequence.cache_tokens
    marker_tokens = {
        token
        for token in filterfalse(is_cell, set(tokens))
        if vocabulary.is_end(token) or _MARKER.fullmatch(vocabulary.piece(token))
    }
    return [position for position, token in enumerate(tokens) if token in marker_tokens]


def _system_prompt_ends(sequence: Sequence, markers: list[int]) -> list[CheckpointPosition]:
    """Makes two guesses: a system prompt may hold markers, and may not end as a turn does."""
    far_markers = [position for position in markers if position >= _MIN_OPENING_TOKENS]
    turn_ends = [
        position
        for position in markers
        if position >= _NEAR_TOKENS and sequence.vocabulary.is_end(sequence.tokens[position])
    ]
    guesses = far_markers[:1] + turn_ends[:1]
    return [CheckpointPosition(position, is_opening=True) for position in guesses]


def _spaced(markers: list[int], previous: int, spacing: int) -> list[CheckpointPosition]:
    positions = []
    for position in markers:
        if position - previous >= max(spacing, _NEAR_TOKENS):
            positions.append(CheckpointPosition(position))
            previous = position
    return positions


def _near_the_end(length: int, markers: list[int], batch_size: int) -> list[CheckpointPosition]:
    near = length - _NEAR_TOKENS
    last_message = max((position for position in markers if position <= near), default=0)
    last_batch = length - TAIL_TOKENS - batch_size
    late_markers = [position for position in markers if position > near]
    answer_heading = min([length - TAIL_TOKENS, *late_markers])
    return [CheckpointPosition(tokens) for tokens in (last_message, last_batch, answer_heading)]
