"""A GGUF file, loaded."""

import ctypes
import re
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path

import llama_cpp

from spectune.runtime.backends.llama import common, library, native
from spectune.runtime.backends.llama.devices.device import local_gpus
from spectune.runtime.backends.llama.devices.placement import Placement
from spectune.runtime.backends.llama.model.tensors import check_gguf, type_bytes, without_tensors
from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.runtime.sandbox.channel import ModelSource

_KV_TYPES: dict[str, tuple[str, Callable[[str], object]]] = {
    "int": ("val_i64", int),
    "float": ("val_f64", float),
    "bool": ("val_bool", "true".__eq__),
    "str": ("val_str", str.encode),
}
"""The types are in the order of llama_model_kv_override_type."""


class Weights:
    def __init__(
        self,
        path: Path,
        placement: Placement = Placement(),  # noqa: B008  It is frozen.
        *,
        copy: Path | None = None,
        instructions: str | None = None,
        repack: bool = True,
        load_mode: str = "auto",
        with_head: bool = False,
        is_head: bool = False,
        dry_run: bool = False,
        kv_overrides: tuple[str, ...] = (),
        extra_params: Mapping[str, int] | None = None,
    ) -> None:
        """`instructions` picks our kernels, and None picks stock.

        A `copy` of the model in another type is loaded in its place. A dry run lays the model out,
        and neither reads nor allocates a tensor.
        """
        check_gguf(path)
        self._file_stamp = _stamp(path)
        native.select(instructions)
        is_packed = bool(instructions and type_bytes(path).keys() & native.TYPES)
        if is_packed:  # A mapped file would stay in memory beside the packed weights.
            load_mode = {"auto": "none", "mmap+mlock": "mlock"}.get(load_mode, load_mode)
        params = placement.params()
        params.use_extra_bufts = repack
        params.load_mode = llama_cpp.llama_load_mode_from_str(
            b"none" if dry_run else load_mode.encode()
        )
        params.load_mtp = with_head
        params.no_alloc = dry_run
        params.no_host = is_packed  # llama.cpp offers weights to a GPU's pinned memory first.
        self._kv_overrides = _kv_overrides(kv_overrides)
        params.kv_overrides = self._kv_overrides
        for name, value in (extra_params or {}).items():
            setattr(params, name, value)
        should_lock = is_packed and load_mode == "mlock" and not dry_run
        locking = native.locking_weights() if should_lock else nullcontext()
        with library.listening() as log_lines, locking:
            handle = open_model(copy or path, params)
        log = "".join(log_lines)
        self.params = params
        self.path = path
        self.copy = copy
        self.handle = handle
        self.placement = placement
        self.close = self.closer(partial(llama_cpp.llama_model_free, handle))
        self.instructions = instructions
        self.layer_devices = _layer_devices(log, placement)
        """The name of each layer's device. As in -ngl, the output counts as a last layer.

        A layer that is split by tensor has several names, with commas between them.
        """
        self.buffers: list[str] = re.findall(r"(\S+) model buffer size", log)
        """The names of the kinds of memory that hold its weights."""
        self.has_alibi = bool(re.search(r"f_max_alibi_bias += [1-9]", log))
        used = re.search(r"n_expert_used += (\d+)", log)
        self.experts_used = int(used[1]) if used else 0
        """By one token, in a layer."""
        self.device_names = list(dict.fromkeys(",".join(self.layer_devices).split(",")))
        self.device = ",".join(self.device_names)
        self.is_dry_run = dry_run
        self.is_mapped = load_mode not in ("none", "mlock", "dio")
        """Whether its file may still be read as it runs."""
        self.with_head = with_head
        self.layers: int = llama_cpp.llama_model_n_layer(handle)
        self.width: int = llama_cpp.llama_model_n_embd(handle)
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
        """Whether the whole model is on this machine's GPUs."""
        gpus = {gpu.name for gpu in local_gpus()}
        return set(self.device_names) <= gpus and not self.placement.keeps_tensors_on_cpu

    @property
    def is_recurrent(self) -> bool:
        """Whether the model is recurrent, wholly or in some layers."""
        model = self.handle
        return bool(
            llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        )

    @property
    def chat_template(self) -> str | None:
        return self.metadata("tokenizer.chat_template")

    @cached_property
    def source_for_helpers(self) -> ModelSource:
        """The source is read from the file, so ask for it at the start."""
        metadata = without_tensors(self.path)
        if _stamp(self.path) != self._file_stamp:
            raise SpectuneError(f"{self.path} changed while it was being loaded. Start again.")
        return ModelSource(common.libraries(), metadata, bytes(self._kv_overrides))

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


def _layer_devices(log: str, placement: Placement) -> list[str]:
    """llama.cpp calls the devices that share a tensor Meta, and does not say which they are."""
    names = re.findall(r"load_tensors: layer +\d+ assigned to device ([^,]+),", log)
    sharing = ",".join(device.name for device in placement.devices())
    return [sharing if name.startswith("Meta(") else name for name in names]


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _kv_overrides(texts: tuple[str, ...]) -> ctypes.Array[llama_cpp.llama_model_kv_override]:
    """Parses texts of the form KEY=TYPE:VALUE into a C array. An empty key ends the array."""
    array = (llama_cpp.llama_model_kv_override * (len(texts) + 1))()
    for entry, text in zip(array, texts, strict=False):
        key, _, typed = text.partition("=")
        kind, _, value = typed.partition(":")
        member, read = _KV_TYPES[kind]
        entry.key = key.encode()
        entry.tag = list(_KV_TYPES).index(kind)
        setattr(entry.value, member, read(value))
    return array


def open_model(path: Path, params: llama_cpp.llama_model_params) -> llama_cpp.llama_model_p:
    library.take_error()
    handle: llama_cpp.llama_model_p | None = llama_cpp.llama_model_load_from_file(
        bytes(path), params
    )
    if not handle:
        reason = library.take_error()
        advice = "If the file is damaged or incomplete, download it again."
        if re.search("buffer|SPLIT_MODE|regex|regular expression", reason):
            advice = "Check -ngl, -sm and -ot, or leave them out."
        raise ConfigError(f"Could not load {path}: {reason.rstrip('.')}. {advice}")
    return handle
