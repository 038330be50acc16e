"""Every setting, with its default and its reason. Flags, variables and TOML all come from here."""

from typing import Any

from spectune.tuner.config.fields import Also
from spectune.tuner.config.images import ImageConfig
from spectune.tuner.config.llama_server import DraftingConfig
from spectune.tuner.config.model import (
    DEFAULT_DRAFT,
    DEFAULT_TARGET,
    MODEST_CONTEXT_TOKENS,
    HubConfig,
    ModelConfig,
    StorageConfig,
)
from spectune.tuner.config.requests import RequestConfig
from spectune.tuner.config.server import ServerConfig
from spectune.tuner.config.tuner import TunerConfig

__all__ = [
    "DEFAULT_DRAFT",
    "DEFAULT_TARGET",
    "MODEST_CONTEXT_TOKENS",
    "Also",
    "Config",
    "DraftingConfig",
    "HubConfig",
    "ImageConfig",
    "ModelConfig",
    "RequestConfig",
    "ServerConfig",
    "StorageConfig",
    "TunerConfig",
]


class Config(ImageConfig, RequestConfig, ServerConfig, DraftingConfig):
    """All of them. A TOML file may hold any, whichever command reads it."""

    def speed_settings(self) -> dict[str, Any]:
        """Returns what the user has set of how the models run and draft, but not which they are."""
        naming = {"model", "model_draft", "hf_repo", "hf_repo_draft", *HubConfig.model_fields}
        names = self.model_fields_set & DraftingConfig.model_fields.keys() - naming
        settings = self.model_dump(mode="json", include=names, exclude_none=True)
        return dict(sorted(settings.items()))
