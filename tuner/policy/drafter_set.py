"""The loaded drafters, sorted by the traits that decide how each is used."""

from collections.abc import Mapping

from spectune.runtime.drafters import Traits


class DrafterSet:
    def __init__(self, traits: Mapping[str, Traits]) -> None:
        self.traits = traits
        self.models = [name for name, each in traits.items() if each.runs_model]
        self.certain = [name for name, each in traits.items() if each.is_certain]
        self.lookups = [name for name in traits if name not in self.models + self.certain]
        self.optional = [name for name, each in traits.items() if each.is_optional]
        self.rider = next((name for name, each in traits.items() if each.spare_row_worth), None)
        """The one that has a use for spare rows."""
        self.quotas = {name: each.max_draft_tokens for name, each in traits.items()}
        self.ngram = next((n for n, t in traits.items() if t.spec_type == "ngram-simple"), None)
        """The one whose outcomes score llama-server's n-gram settings."""
