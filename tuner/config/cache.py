"""What is kept of earlier prompts. `cache_ram` is in `model.py`, since it depends on --rpc."""

from typing import Annotated

from spectune.runtime.retention import DEFAULT_RETENTION, Retention
from spectune.tuner.config.fields import Also, Count, Section


class CacheConfig(Section):
    swa_full: bool = DEFAULT_RETENTION.swa_full
    """Give sliding-window layers a cache of the whole context, which allows wider trees."""
    ctx_checkpoints: Annotated[Count, Also("-ctxcp --swa-checkpoints")] = (
        DEFAULT_RETENTION.checkpoints
    )
    """The most checkpoints of a conversation's window or recurrent state, within --cache-ram."""
    checkpoint_min_step: Annotated[Count, Also("-cms")] = DEFAULT_RETENTION.spacing
    """Tokens between the checkpoints in the middle of a prompt; with 0 each message has one."""

    @property
    def retention(self) -> Retention:
        return Retention(self.swa_full, self.ctx_checkpoints, self.checkpoint_min_step)
