"""Whether a learned head would pay on this machine, and the command that trains one.

A step gives one token, and each node of its tree with that node's probability. It costs the
target's pass at that width, and the drafting. The gain is the best speed with a head over the best
with the lookups alone.
"""

import shlex
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import platformdirs

from spectune.tuner.config import Config
from spectune.tuner.policy.tuner import Tuner

_HEAD_NODES = (0.46, 0.18, 0.1, 0.07, 0.05, 0.04, 0.03)
"""The probability that each node of the best tree is accepted, for a 30-minute head on prose."""
_LOOKUP_NODES = (0.15, 0.05, 0.03)
"""The same for the lookups alone, which cost nothing to draft."""
_HEAD_PASSES = 2
"""In each step."""
_HEAD_PASS_COST = 0.035
"""In passes of the target."""
_MIN_HEAD_PASS_SECONDS = 0.001
"""The head runs on the CPU, however fast the target's device is."""
_MIN_GAIN = 1.1


def head_gain(verify: Sequence[float], pass_seconds: float) -> float:
    """Returns the speed on prose with a head, over that without. `verify` is as in `Costs`.

    >>> cheap_width = [1 + 0.05 * nodes for nodes in range(8)]
    >>> round(head_gain(cheap_width, pass_seconds=0.05), 2)
    1.3

    A head is too slow for a very quick target, and no use where a token costs a pass to verify.

    >>> round(head_gain(cheap_width, pass_seconds=0.002), 2)
    0.75
    >>> round(head_gain([1, 2, 3, 4], pass_seconds=0.05), 2)
    0.93
    """
    head_pass_cost = max(_HEAD_PASS_COST, _MIN_HEAD_PASS_SECONDS / pass_seconds)
    with_head = _best_speed(_HEAD_NODES, verify, drafting=_HEAD_PASSES * head_pass_cost)
    without_head = _best_speed(_LOOKUP_NODES, verify, drafting=0.0)
    return with_head / without_head


def _best_speed(nodes: Sequence[float], verify: Sequence[float], drafting: float) -> float:
    """Returns the tokens for each pass of cost, at the best size of tree."""
    tokens_by_size = accumulate(nodes, initial=1.0)
    sizes = zip(tokens_by_size, verify, strict=False)
    return max(tokens / (cost + drafting) for tokens, cost in sizes)


def advised_gain(tuner: Tuner, config: Config) -> float | None:
    """Returns a head's gain if one should be trained. Call it under the tuner's lock."""
    # A target that cannot roll back has no drafters, and so no adaptive arm.
    has_adaptive_arm = config.is_adaptive and tuner.arms.adaptive is not None
    would_use_head = has_adaptive_arm and config.mtp and not tuner.drafters.models
    if not would_use_head or not tuner.costs.model.verify.is_timed:
        return None
    costs = tuner.costs.expected
    gain = head_gain(costs.verify.tolist(), costs.pass_seconds)
    return gain if gain >= _MIN_GAIN else None


def needs_state_dir(state_dir: Path) -> bool:
    """Says whether the command must name the folder. A shell lacks systemd's default for it."""
    return state_dir != platformdirs.user_state_path("spectune")


def train_command(target: Path, state_dir: Path | None = None) -> str:
    """Returns the command, quoted for a shell.

    >>> train_command(Path("/my models/a.gguf"), Path("/srv/state"))
    "spectune head train -m '/my models/a.gguf' --state-dir /srv/state"
    """
    words = ["spectune", "head", "train", "-m", str(target)]
    if state_dir and needs_state_dir(state_dir):
        words += ["--state-dir", str(state_dir)]
    return shlex.join(words)
