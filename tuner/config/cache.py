"""What is kept of earlier prompts."""

from spectune.runtime.retention import Retention
from spectune.tuner.config.fields import Section


class CacheConfig(Section):
    @property
    def retention(self) -> Retention:
        return Retention()
