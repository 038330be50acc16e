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
"""Those whose head this llama.cpp has a graph for. It would run any other's whole trunk."""


def has_head(path: Path) -> bool:
    """An MTP head. Some files list one whose weights were left out."""
    return tensors.architecture(path) in _WITH_MTP and any(
        name.endswith(".nextn.eh_proj.weight") for name in tensors.tensor_bytes(path)
    )


def kind_of(path: Path) -> Kind | None:
    """Of a file that holds a head and no model."""
    if has_head(path) and not any(each.startswith("blk.0.") for each in tensors.tensor_bytes(path)):
        return "mtp"
    return _KINDS.get(tensors.architecture(path))


def taps_of(kind: Kind, head: Weights, target: Weights) -> tuple[int, ...]:
    if kind == "mtp":
        return (NEXTN,)
    count = llama_cpp.llama_model_target_layer_ids_n(head.handle)
    layers = llama_cpp.llama_model_target_layer_ids(head.handle)[:count] if count else []
    return tuple(NEXTN if kind == "eagle3" and each == target.layers else each for each in layers)


def block_size(head: Weights) -> int:
    return int(head.metadata("dflash.block_size") or 16)


def check_fit(kind: Kind, head: Weights, target: Weights) -> None:
    if reason := _layers_misfit(kind, head, target) or _sizes_misfit(kind, head, target):
        raise ConfigError(f"{head.path} cannot draft for {target.path}: {reason}.")


def _layers_misfit(kind: Kind, head: Weights, target: Weights) -> str | None:
    if kind == "mtp" and head.architecture == ASSISTANT and target.architecture != "gemma4":
        return f"it is for a gemma4 model, and this one is {target.architecture}"
    taps = taps_of(kind, head, target)
    if not taps or (kind != "mtp" and min(taps) < -(kind == "eagle3")):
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
    if "markov_w1.weight" in tensors.tensor_bytes(head.path) and not head.metadata(
        "dflash.block_size"
    ):
        return "it does not give the size of its block"
    return None


def _sizes_misfit(kind: Kind, head: Weights, target: Weights) -> str | None:
    borrows = not {"token_embd.weight", "output.weight"} <= tensors.tensor_bytes(head.path).keys()
    sizes: list[tuple[str, object, object]] = []
    if kind == "mtp":
        width = llama_cpp.llama_model_n_embd_out
        sizes.append(("width", width(head.handle), width(target.handle)))
    if kind == "eagle3":
        sizes.append(("width", head.metadata("eagle3.target_hidden_size"), str(target.width)))
    if kind == "dflash" or (kind == "eagle3" and borrows):
        sizes.append(("width", head.width, target.width))
    for key in ("key_length", "key_length_swa") if head.architecture == ASSISTANT else ():
        ours, theirs = (e.metadata(f"{e.architecture}.attention.{key}") for e in (head, target))
        sizes.append(("key length", ours, theirs))
    if borrows:
        sizes.append(("vocabulary", head.vocabulary.size, target.vocabulary.size))
    for name, wanted, found in sizes:
        if wanted != found:
            return f"it is for a model with a {name} of {wanted}, and the target's is {found}"
    return target.vocabulary.first_other_token(head.vocabulary)
