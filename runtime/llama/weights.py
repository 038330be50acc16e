"""A GGUF file, loaded."""

import ctypes
import re
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import llama_cpp

from spectune.runtime.errors import ConfigError
from spectune.runtime.llama import library, native
from spectune.runtime.llama.devices import local_gpus
from spectune.runtime.llama.placement import Placement
from spectune.runtime.llama.tensors import check_gguf, type_bytes
from spectune.runtime.llama.vocabulary import LlamaVocabulary


class Weights:
    def __init__(
        self,
        path: Path,
        placement: Placement = Placement(),  # noqa: B008  It is frozen.
        *,
        instructions: str | None = None,
        repack: bool = True,
        load_mode: str = "auto",
        with_head: bool = False,
        is_head: bool = False,
        dry_run: bool = False,
    ) -> None:
        """`instructions` picks our kernels, and None picks stock.

        A dry run lays the model out, and neither reads nor allocates a tensor.
        """
        check_gguf(path)
        native.select(instructions)
        if instructions and load_mode == "auto" and type_bytes(path).keys() & native.TYPES:
            load_mode = "none"  # A mapped file would stay in memory beside the packed weights.
        with placement.params() as params, library.listening() as log:
            params.use_extra_bufts = repack
            params.load_mode = llama_cpp.llama_load_mode_from_str(
                b"none" if dry_run else load_mode.encode()
            )
            params.load_mtp = with_head
            params.no_alloc = dry_run
            handle = open_model(path, params)
        self.path = path
        self.handle = handle
        self.placement = placement
        self.close = self.closer(partial(llama_cpp.llama_model_free, handle))
        self.instructions = instructions
        self.layer_devices: list[str] = re.findall(
            r"load_tensors: layer +\d+ assigned to device ([^,]+),", "".join(log)
        )
        """The name of each layer's device. As in -ngl, the output counts as a last layer."""
        self.device = ",".join(dict.fromkeys(self.layer_devices))
        self.is_dry_run = dry_run
        self.is_mapped = load_mode not in ("none", "dio")
        """Whether its file may still be read as it runs."""
        self.with_head = with_head
        self.layers: int = llama_cpp.llama_model_n_layer(handle)
        self.width: int = llama_cpp.llama_model_n_embd(handle)
        self.loaded_layers = len(self.layer_devices) - 1 if with_head else self.layers
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(handle)
        vocabulary = llama_cpp.llama_model_get_vocab(handle)
        has_tokens = vocabulary and llama_cpp.llama_vocab_type(vocabulary)
        if not has_tokens or not (is_head or self._generates()):
            self.close()
            raise ConfigError(f"{path} is not a model that generates text token by token.")
        self.vocabulary = LlamaVocabulary(vocabulary)

    @property
    def architecture(self) -> str | None:
        return self.metadata("general.architecture")

    @property
    def is_on_gpu(self) -> bool:
        """Whether all of it is, and on this machine."""
        gpus = {each.name for each in local_gpus()}
        return set(self.layer_devices) <= gpus and not self.placement.cpu_moe

    @property
    def is_recurrent(self) -> bool:
        """Wholly, or in some layers."""
        model = self.handle
        return bool(
            llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        )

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

    def closer(self, free: Callable[[], None]) -> Callable[[], object]:
        """Returns a function that calls `free` once. Otherwise that is done at exit, newest first.

        Metal aborts a process that ends with a buffer allocated. But llama.cpp also aborts if it
        frees one on a worker that has gone, so those are left.
        """
        finalizer = weakref.finalize(Weights, free)
        finalizer.atexit = not self.placement.workers
        return finalizer

    def _generates(self) -> bool:
        return (
            not llama_cpp.llama_model_has_encoder(self.handle)
            and not llama_cpp.llama_model_is_diffusion(self.handle)
            and self.metadata(f"{self.architecture}.attention.causal") != "false"
        )


def open_model(path: Path, params: llama_cpp.llama_model_params) -> llama_cpp.llama_model_p:
    library.take_error()
    handle: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_file(
        bytes(path), params
    )
    if not handle:
        raise ConfigError(
            f"Could not load {path}: {library.take_error()}. "
            "If the file is damaged or incomplete, download it again."
        )
    return handle
