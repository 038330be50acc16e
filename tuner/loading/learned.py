"""Opens a learned head for its target."""

from pathlib import Path

import structlog

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.hidden import FINAL, can_tap
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.drafters.learned.drafter import KEPT_STATES
from spectune.runtime.drafters.learned.file import HeadFile, Origin, read_head
from spectune.runtime.drafters.learned.head import LearnedHead
from spectune.runtime.errors import ConfigError
from spectune.tuner.loading.fingerprint import fingerprint

_TAPPED_DEPTH = 0.72
"""A layer that far up knows more of the coming words than the last, which is busy with the next."""

_log = structlog.get_logger()


def origin_of(target: Weights) -> Origin:
    layer = int(_TAPPED_DEPTH * target.layers)
    taps = (layer, FINAL) if can_tap(target, layer) else (FINAL,)
    return Origin(model=target.path.name, fingerprint=fingerprint(target.path), taps=taps)


def read_for(path: Path, target: Weights) -> HeadFile:
    head = read_head(path)
    header = head.header
    network = head.network
    if header.fingerprint != fingerprint(target.path):
        raise ConfigError(
            f"The head {path} was learned for {header.model!r}, and {target.path} is another "
            f"model or quantisation. `spectune head train -m {target.path}` makes one for it."
        )
    ends_with_final = header.taps[-1] == FINAL
    tappable = [can_tap(target, layer) for layer in header.taps]
    has_same_width = network.width == target.width == len(network.embedding_mean)
    fits_target = ends_with_final and all(tappable) and has_same_width
    if not fits_target or network.vocabulary[-1] >= target.vocabulary.size:
        raise ConfigError(f"The head {path} is damaged: its sizes are not those of {target.path}.")
    return head


def open_learned_head(
    path: Path | None, target: LlamaContext, *, is_named: bool
) -> LearnedHead | None:
    """Opens the head at `path`. A bad head stops the start only if the user named it."""
    if not path:
        return None
    try:
        head = read_for(path, target.weights)
    except ConfigError as error:
        if is_named:
            raise
        _log.error("serving without the learned head", reason=str(error))
        return None
    _log.info("learned head loaded", path=str(path), acceptance=head.header.acceptance)
    return LearnedHead(target, head, KEPT_STATES)
