"""Faults whose message is written for the user, and is shown without a traceback."""


class SpectuneError(Exception):
    """Says what was wrong, with the value, and what to do next."""


class ConfigError(SpectuneError):
    """A setting or a file is wrong, and will be wrong again on a restart."""


class RequestError(SpectuneError):
    """One request cannot be served. The daemon carries on."""


class ContextOverflowError(RequestError):
    def __init__(self, prompt_tokens: int, context_size: int) -> None:
        # Coding agents look for these words to decide when to compact a conversation.
        super().__init__(
            f"The request ({prompt_tokens} tokens) exceeds the available context size "
            f"({context_size} tokens). Shorten it, or start the daemon with a larger -c."
        )
        self.prompt_tokens = prompt_tokens
        self.context_size = context_size


class DecodeError(SpectuneError):
    """llama.cpp could not run a batch."""
