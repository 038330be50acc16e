"""Converts a safetensors checkpoint to GGUF with numpy alone, one tensor at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from spectune.runtime.errors import ConfigError
from spectune.tuner.loading.hub.template import with_past_calls

DIRECT_TYPES = {
    "Q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "F16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "BF16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
"""This file writes these types itself. llama.cpp makes the other types from BF16."""

_SAFETENSORS_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Family(NamedTuple):
    architecture: gguf.MODEL_ARCH
    splitter: dict[str, Any]
    """What its tokenizer does before it maps bytes."""
    pre_tokenizer: str
    """llama.cpp's name for that splitter."""


_FAMILIES = {
    "LlamaForCausalLM": _Family(
        gguf.MODEL_ARCH.LLAMA, {"type": "Digits", "individual_digits": True}, "smollm"
    ),
    "SmolLM3ForCausalLM": _Family(
        gguf.MODEL_ARCH.SMOLLM3, {"type": "Split", "pattern": {"Regex": _LLAMA3_WORDS}}, "smaug-bpe"
    ),
}


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int

    def read(self) -> NDArray[np.float32]:
        count = int(np.prod(self.shape))
        raw = np.fromfile(self.file, _SAFETENSORS_TYPES[self.dtype], count, offset=self.offset)
        if self.dtype == "BF16":  # The upper half of a float32.
            raw = (raw.astype(np.uint32) << 16).view(np.float32)
        return raw.astype(np.float32, copy=False).reshape(self.shape)


def check_supported(folder: Path, repo: str) -> None:
    """Refuses a checkpoint that cannot be converted.

    It needs only the JSON files, so that an unsupported model is refused before its weights come.
    A wrong conversion loads and then talks nonsense, so only what the tests cover gets through.
    """
    config = _read_json(folder / "config.json")
    pre_tokenizer = _read_json(folder / "tokenizer.json").get("pre_tokenizer") or {}
    splitters = pre_tokenizer.get("pretokenizers", [])
    later_steps = [splitter["type"] for splitter in splitters[1:]]
    rope_flags = config.get("no_rope_layers", [])
    unrotated = [layer for layer, has_rope in enumerate(rope_flags) if not has_rope]
    family = _family(config)
    if not family:
        reason = f"its architecture is {config.get('architectures')}"
    elif config.get("rope_scaling") or config.get("quantization_config"):
        reason = "it has scaled RoPE or quantised weights"
    elif "no_rope_layers" in config and unrotated != [*range(3, config["num_hidden_layers"], 4)]:
        reason = "the layers without RoPE are not every fourth"
    elif later_steps != ["ByteLevel"] or splitters[0] | family.splitter != splitters[0]:
        reason = "its tokenizer is not SmolLM's"
    else:
        return
    raise ConfigError(
        f"{repo} has no GGUF file, and spectune cannot convert it: {reason}. It converts only "
        f"SmolLM2 and SmolLM3. Look for a GGUF repository, often named {repo}-GGUF."
    )


def _family(config: dict[str, Any]) -> _Family | None:
    return _FAMILIES.get(",".join(config.get("architectures") or []))


def convert(folder: Path, destination: Path, name: str, quantisation: str) -> None:
    config = _read_json(folder / "config.json")
    matrix_type, file_type = DIRECT_TYPES[quantisation]
    family = _FAMILIES[config["architectures"][0]]
    writer = gguf.GGUFWriter(destination, gguf.MODEL_ARCH_NAMES[family.architecture])
    metadata = gguf.Metadata.load(model_path=folder)  # With the sampling that it recommends.
    metadata.name = name
    metadata.set_gguf_meta_model(writer)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config["vocab_size"], family.pre_tokenizer)

    names = gguf.get_tensor_name_map(family.architecture, config["num_hidden_layers"])
    tensors = list(_tensors(folder))
    if config.get("tie_word_embeddings", False):
        tensors = [tensor for tensor in tensors if tensor.name != "lm_head.weight"]
    vector_type = gguf.GGMLQuantizationType.F32
    types = [matrix_type if len(tensor.shape) > 1 else vector_type for tensor in tensors]
    for tensor, kind in zip(tensors, types, strict=True):
        renamed = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
        if renamed is None or tensor.dtype not in _SAFETENSORS_TYPES:
            raise ConfigError(
                f"Cannot convert {name}: unknown {tensor.dtype} tensor {tensor.name}."
            )
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        size_bytes = int(np.prod(byte_shape))
        writer.add_tensor_info(
            renamed, byte_shape, np.dtype(np.uint8), tensor_nbytes=size_bytes, raw_dtype=kind
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        progress = tqdm(
            tensors, desc=f"Converting {name} to {quantisation}", unit="tensor", mininterval=0.5
        )
        for tensor, kind in zip(progress, types, strict=True):
            writer.write_tensor_data(gguf.quantize(_laid_out(tensor, config), kind))
    finally:
        writer.close()


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _tensors(folder: Path) -> Iterator[_Tensor]:
    # The safetensors package's numpy reader refuses BF16, which nearly every checkpoint uses.
    for file in sorted(folder.glob("model*.safetensors")):
        with file.open("rb") as stream:
            header_bytes = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(header_bytes))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = 8 + header_bytes + entry["data_offsets"][0]
            yield _Tensor(
                name=name,
                dtype=entry["dtype"],
                shape=tuple(entry["shape"]),
                file=file,
                offset=offset,
            )


def _laid_out(tensor: _Tensor, config: dict[str, Any]) -> NDArray[np.float32]:
    """Returns the tensor's values in llama.cpp's order.

    llama.cpp rotates neighbouring rows of a head, where the checkpoint pairs its two halves.
    """
    values = tensor.read()
    if ".q_proj." in tensor.name:
        heads = config["num_attention_heads"]
    elif ".k_proj." in tensor.name:
        heads = config["num_key_value_heads"]
    else:
        return values
    halves = values.reshape(heads, 2, -1, *tensor.shape[1:])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = config.get("rope_parameters") or config
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope.get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int, pre_tokenizer: str) -> None:
    tokenizer = _read_json(folder / "tokenizer.json")
    spellings = [f"[PAD{token}]" for token in range(size)]
    types = [gguf.TokenType.UNUSED] * size
    for spelling, token in tokenizer["model"]["vocab"].items():
        spellings[token] = spelling
        types[token] = gguf.TokenType.NORMAL
    for added in tokenizer.get("added_tokens", []):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        spellings[added["id"]] = added["content"]
        types[added["id"]] = kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(spellings)
    writer.add_token_types(types)
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token.setdefault("bos", False)
    if isinstance(special.chat_template, str):
        special.chat_template = with_past_calls(special.chat_template)
    special.add_to_gguf(writer, quiet=True)
