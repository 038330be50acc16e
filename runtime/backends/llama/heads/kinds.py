"""Which kind of head a file holds, and whether it fits a target. llama.cpp aborts if not."""

from pathlib import Path
from typing import Literal

import llama_cpp

from spectune.runtime.backends.llama.hidden import NEXTN, can_tap
from spectune.runtime.backends.llama.model import tensors
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.errors import ConfigError

Kind = Literal["mtp", "eagle3", "dflash"]

ASSISTANT = "gemma4-assistant"
"""An MTP head that reads the target's own cache."""

_KINDS: dict[str | None, Kind] = {"eagle3": "eagle3", "dflash": "dflash", ASSISTANT: "mtp"}
_WITH_MTP = frozenset(
    """bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 deepseek41 glm-dsa glm4moe glm5-next
    hy_v3 mellum mimo2 nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp step35 xing4_0""".split()  # noqa: SIM905
)
"""llama.cpp has a graph for these architectures' heads. It would run any other's whole trunk."""


def has_head(path: Path) -> bool:
    """Says whether the file holds an MTP head. Some files list one whose weights were left out."""
    return tensors.architecture(path) in _WITH_MTP and any(
        name.endswith(".nextn.eh_proj.weight") for name in tensors.tensor_bytes(path)
    )


def kind_of(path: Path) -> Kind | None:
    """Returns the kind of head in a file that holds a head and no model, and otherwise None."""
    if has_head(path):
        has_trunk = any(name.startswith("blk.0.") for name in tensors.tensor_bytes(path))
        if not has_trunk:
            return "mtp"
    return _KINDS.get(tensors.architecture(path))


def taps_of(kind: Kind, head: Weights, target: Weights) -> tuple[int, ...]:
    if kind == "mtp":
        return (NEXTN,)
    count = llama_cpp.llama_model_target_layer_ids_n(head.handle)
    layers = llama_cpp.llama_model_target_layer_ids(head.handle)[:count] if count else []
    if kind == "eagle3":
        return tuple(NEXTN if layer == target.layers else layer for layer in layers)
    return tuple(layers)


def block_size(head: Weights) -> int:
    return int(head.metadata("dflash.block_size") or 16)


def check_fit(kind: Kind, head: Weights, target: Weights) -> None:
    reason = _layers_misfit(kind, head, target) or _sizes_misfit(kind, head, target)
    if reason:
        raise ConfigError(f"{head.path} cannot draft for {target.path}: {reason}.")


def _layers_misfit(kind: Kind, head: Weights, target: Weights) -> str | None:
    if kind == "mtp" and head.architecture == ASSISTANT and target.architecture != "gemma4":
        return f"it is for a gemma4 model, and this one is {target.architecture}"
    taps = taps_of(kind, head, target)
    lowest_tap = 0 if kind == "dflash" else NEXTN
    if not taps or min(taps) < lowest_tap:
        return "it names no layers of the target to read"
    for tap in taps:
        if tap >= target.layers and not can_tap(target, tap):
            return f"it reads layer {tap}, and the target has {target.layers} layers"
        if not can_tap(target, tap):
            return f"llama.cpp cannot expose the hidden states of a {target.architecture} model"
    if kind == "eagle3" and head.layers != 1:
        return f"it has {head.layers} layers, and llama.cpp runs EAGLE-3 with one"
    if kind == "dflash" and head.vocabulary.mask < 0:
        return "it names no mask token"
    if kind == "dflash" and not 1 < block_size(head) <= MAX_DRAFT_TOKENS + 1:
        return f"its block of {block_size(head)} is not 2 to {MAX_DRAFT_TOKENS + 1} tokens"
    needs_block_size = "markov_w1.weight" in tensors.tensor_bytes(head.path)
    if needs_block_size and not head.metadata("dflash.block_size"):
        return "it does not give the size of its block"
    return None


def _sizes_misfit(kind: Kind, head: Weights, target: Weights) -> str | None:
    names = tensors.tensor_bytes(head.path)
    borrows = "token_embd.weight" not in names or "output.weight" not in names
    sizes: list[tuple[str, object, object]] = []
    if kind == "mtp":
        width = llama_cpp.llama_model_n_embd_out
        sizes.append(("width", width(head.handle), width(target.handle)))
    if kind == "eagle3":
        sizes.append(("width", head.metadata("eagle3.target_hidden_size"), str(target.width)))
    if kind == "dflash" or (kind == "eagle3" and borrows):
        sizes.append(("width", head.width, target.width))
    if head.architecture == ASSISTANT:
        for key in "key_length", "key_length_swa":
            head_length = head.metadata(f"{head.architecture}.attention.{key}")
            target_length = target.metadata(f"{target.architecture}.attention.{key}")
            sizes.append(("key length", head_length, target_length))
    if borrows:
        sizes.append(("vocabulary", head.vocabulary.size, target.vocabulary.size))
    for name, wanted, found in sizes:
        if wanted != found:
            return f"it is for a model with a {name} of {wanted}, and the target's is {found}"
    return target.vocabulary.first_other_token(head.vocabulary)
