"""The loaded drafters, sorted by the traits that decide how each is used."""

from collections.abc import Mapping

from spectune.runtime.drafters import Traits


class DrafterSet:
    def __init__(self, traits: Mapping[str, Traits]) -> None:
        self.traits = traits
        self.models = [name for name in traits if traits[name].runs_model]
        self.certain = [name for name in traits if traits[name].is_certain]
        self.lookups = [name for name in traits if name not in self.models + self.certain]
        self.optional = [name for name in traits if traits[name].is_optional]
        self.quotas = {name: traits[name].max_draft_tokens for name in traits}
        ngrams = [name for name in traits if traits[name].spec_type == "ngram-simple"]
        self.ngram = ngrams[0] if ngrams else None
        """The one whose outcomes score llama-server's n-gram settings."""
