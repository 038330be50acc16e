"""Checking a generated model's text against a fresh reading of it."""

import random
from dataclasses import replace

from spectune.runtime.backends.llama.devices.device import local_gpus
from spectune.runtime.model import Feed
from spectune.runtime.sampling.sampler import Sampler
from spectune.runtime.sampling_params import GREEDY
from support import tiny

ENDLESS = replace(GREEDY, logit_bias={2: -100})
HAS_GPU = bool(local_gpus())
ROUNDING_LOGITS = 0.25 if HAS_GPU else 0.1
"""How far the shape of a batch may move a logit. A wrong state moves one by whole units.

CUDA multiplies floats with 10 bits of precision at some widths, and with 23 at others.
"""


def words(seed, count):
    return random.Random(seed).choices(range(3, tiny.VOCABULARY), k=count)


def logits_after(context, tokens):
    context.keep(0, 0)
    context.want_whole_rows(0, True)
    for start in range(0, len(tokens), 64):
        ((row,),) = context.decode([Feed(0, tokens[start : start + 64], 1)])
    return row.logits.copy()


def assert_is_the_targets_own(reference, request, output):
    """Each token is the best after a fresh reading of the text before it, but for rounding."""
    assert len(output) == request.max_tokens
    reference.keep(0, 0)
    reference.want_whole_rows(0, True)
    text = list(request.prompt)
    for token in output:
        while unread := text[len(reference.cached[0]) :][:64]:
            ((row,),) = reference.decode([Feed(0, unread, 1)])
        assert row.logits[token] > row.logits[3:].max() - ROUNDING_LOGITS, f"at {len(text)}"
        text.append(token)


def assert_is_drawn_from(reference, request, output):
    """Each token is what the request's sampler draws from a fresh reading, but for rounding."""
    sampler = Sampler(request.sampling, None)
    reference.keep(0, 0)
    reference.want_whole_rows(0, True)
    text = list(request.prompt)
    for token in output:
        while unread := text[len(reference.cached[0]) :][:64]:
            ((row,),) = reference.decode([Feed(0, unread, 1)])
        assert is_near_tie(sampler, row.logits, token, text, ROUNDING_LOGITS), f"at {len(text)}"
        text.append(token)


def is_near_tie(sampler, logits, token, history, margin):
    """Says whether moving each logit by at most half of the margin can make it draw the token.

    The other tokens matter too: they decide whether either rival passes top-p and min-p.
    """
    rival = sampler.sample(logits, history)
    if rival == token:
        return True
    for shift_of_others in 0, -margin / 2, margin / 2:
        nudged = logits + shift_of_others
        nudged[token] = logits[token] + margin / 2
        nudged[rival] = logits[rival] - margin / 2
        if sampler.sample(nudged, history) == token:
            return True
    return False
