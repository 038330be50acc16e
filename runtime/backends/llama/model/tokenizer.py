"""A GGUF file's vocabulary without its weights, for tokenizing a corpus."""

import ctypes
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.model.tensors import check_gguf
from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.backends.llama.model.weights import open_model
from spectune.runtime.errors import ConfigError

_LEAD = "\n"


class Tokenizer:
    """It is read-only, so any thread may use it. A control token's spelling is plain text to it."""

    def __init__(self, path: Path) -> None:
        check_gguf(path)
        library.initialise()
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        model = open_model(path, params)
        self.path = path
        self._model = model
        handle = llama_cpp.llama_model_get_vocab(model)
        if not handle or not llama_cpp.llama_vocab_type(handle):
            self.close()
            raise ConfigError(f"{path} has no vocabulary. Name the model that you will serve.")
        self._handle = handle
        self.vocabulary = LlamaVocabulary(handle)

    def tokenize(self, text: str) -> NDArray[np.int32]:
        data = text.encode(errors="replace")
        count = -(len(data) + 8)
        while count < 0:  # It says how much room it needs.
            tokens = np.empty(-count, np.int32)
            buffer = (ctypes.c_int32 * len(tokens)).from_buffer(tokens.data)
            count = llama_cpp.llama_tokenize(
                self._handle, data, len(data), buffer, len(tokens), False, False
            )
        return tokens[:count]

    def tokenize_within(self, text: str) -> NDArray[np.int32]:
        """Tokenizes text that follows other text, without SentencePiece's leading space."""
        lead = self.tokenize(_LEAD)
        tokens = self.tokenize(_LEAD + text)
        if np.array_equal(tokens[: len(lead)], lead):
            return tokens[len(lead) :]
        return self.tokenize(text)

    def close(self) -> None:
        llama_cpp.llama_model_free(self._model)
