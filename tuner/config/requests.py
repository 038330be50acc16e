"""What a request gets by default, and its limits."""

from spectune.tuner.config.fields import Positive, Section


class RequestConfig(Section):
    max_body_bytes: Positive = 16 * 2**20
    """A larger request gets 413."""
    max_queue: Positive = 256
    """With this many requests waiting, the next gets 429."""
