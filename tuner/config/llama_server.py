"""Settings that exist so that a llama-server command line works here."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from spectune.tuner.config.fields import split_commas
from spectune.tuner.config.model import ModelConfig
from spectune.tuner.config.tuner import TunerConfig

SpecType = Literal[
    "none",
    "draft-simple",
    "draft-mtp",
    "draft-eagle3",
    "draft-dflash",
    "draft-dflash2",
    "draft-dspark",
    "draft-lilicorr",
    "ngram-simple",
    "ngram-map-k",
    "ngram-map-k4v",
    "ngram-mod",
    "ngram-cache",
]


class DraftingConfig(TunerConfig, ModelConfig):
    spec_type: Annotated[tuple[SpecType, ...], BeforeValidator(split_commas)] = ()
    """With none, nothing is drafted. Other types must be at hand, and the tuner weighs them."""

    @property
    def head_kinds(self) -> tuple[str, ...]:
        draft_types = (name for name in self.spec_type if name.startswith("draft-"))
        return tuple(name.removeprefix("draft-") for name in draft_types if name != "draft-simple")

    @property
    def names_draft_model(self) -> bool:
        return "draft-simple" in self.spec_type

    @property
    def has_fixed_ngram(self) -> bool:
        return not self.tune and not self.pinned_lookahead and "ngram-simple" in self.spec_type

    def wants_head(self, *, has_draft: bool) -> bool:
        wants_both = {"draft-simple", "draft-mtp"} <= set(self.spec_type)
        return super().wants_head(has_draft=has_draft and not wants_both)

    @model_validator(mode="before")
    @classmethod
    def _reads_llama_servers_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("parallel") in (-1, "-1"):
            values = {name: value for name, value in values.items() if name != "parallel"}
        if split_commas(values.get("spec_type")) in (["none"], ("none",)):
            return values | {"tune": False, "spec_draft_n_max": 0, "mtp": False}
        return values

    @model_validator(mode="after")
    def _has_each_type(self) -> Self:
        is_default_pair = not (self.model or self.hf_repo)
        has_draft_model = self.model_draft or self.hf_repo_draft or is_default_pair
        for kind in self.spec_type:
            if kind == "draft-simple" and not has_draft_model:
                raise ValueError(f"spec_type {kind} needs a draft model: name one with -md or -hfd")
            is_head = kind.removeprefix("draft-") in self.head_kinds
            if is_head and not has_draft_model and not self.mtp:
                raise ValueError(f"spec_type {kind} cannot go with --no-mtp")
            if is_head and kind != "draft-mtp" and not (has_draft_model or self.hf_repo):
                raise ValueError(f"spec_type {kind} needs a head: name its file with -md or -hfd")
            is_fixed_ngram = kind == "ngram-simple" and self.has_fixed_ngram
            if kind.startswith("ngram") and not (self.is_adaptive or is_fixed_ngram):
                raise ValueError(
                    f"spec_type {kind} needs the tuner, and all its arms. "
                    "Only ngram-simple can be held with --no-tune"
                )
        return self
