"""A GGUF file, loaded."""

import ctypes
from pathlib import Path

import llama_cpp

from spectune.runtime.errors import ConfigError
from spectune.runtime.llama import library
from spectune.runtime.llama.vocabulary import LlamaVocabulary

ALL_LAYERS = -1


class Weights:
    def __init__(self, path: Path, gpu_layers: int | None = None, repack: bool = True) -> None:
        """`gpu_layers` defaults to all of them where there is a GPU."""
        check_gguf(path)
        gpus = [device.name for device in library.devices() if device.is_gpu]
        if gpu_layers and not gpus:
            raise ConfigError(
                f"GPU layers were asked for {path.name}, but llama.cpp sees no GPU. Leave out "
                "-ngl and -ngld, or rebuild with SPECTUNE_BACKEND=cuda or metal."
            )
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = ALL_LAYERS if gpu_layers is None else gpu_layers
        params.use_extra_bufts = repack
        library.take_error()
        handle = llama_cpp.llama_model_load_from_file(bytes(path), params)
        if not handle:
            raise ConfigError(
                f"Could not load {path}: {library.take_error()}. "
                "If the file is damaged or incomplete, download it again."
            )
        self.path = path
        self.handle = handle
        self.device = ",".join(gpus) if gpus and params.n_gpu_layers else "CPU"
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(handle)
        vocabulary = llama_cpp.llama_model_get_vocab(handle)
        if not vocabulary or not llama_cpp.llama_vocab_type(vocabulary) or not self._generates():
            self.close()
            raise ConfigError(f"{path} is not a model that generates text token by token.")
        self.vocabulary = LlamaVocabulary(vocabulary)

    @property
    def chat_template(self) -> str | None:
        return self.metadata("tokenizer.chat_template")

    def metadata(self, key: str) -> str | None:
        size = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), b"", 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)

    def _generates(self) -> bool:
        architecture = self.metadata("general.architecture")
        return (
            not llama_cpp.llama_model_has_encoder(self.handle)
            and not llama_cpp.llama_model_is_diffusion(self.handle)
            and self.metadata(f"{architecture}.attention.causal") != "false"
        )


def check_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ConfigError(f"Could not read the model {path}: {error.strerror}.") from error
    if magic != b"GGUF":
        raise ConfigError(
            f"{path} is not a GGUF file (it starts with {magic!r}). "
            "`spectune pull REPO` fetches or converts one."
        )
