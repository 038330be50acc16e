"""A tiny head of each kind, and its target. Few tokens are likely, so guesses often hit."""

import gguf
import numpy as np

from support import families, tiny
from support.families import DENSE, LINE, NORMED_HEADS, attention
from support.tiny import VOCABULARY, WIDTH, WORDS

LIKELY = [300, 301, 302, 303]
BLOCK, RANK, CHOICES = 6, 8, 3
LAYER = attention() | DENSE | {"ffn_norm.weight": LINE}
ENDS = {"token_embd.weight": (VOCABULARY, WIDTH), "output.weight": (VOCABULARY, WIDTH)}


def write(path, architecture, layers, others, settings, width=WIDTH, words=WORDS):
    writer = tiny.start(path, architecture, words, layers=len(layers))
    sizes = {"embedding_length": width, "feed_forward_length": WIDTH, "attention.head_count": 1}
    sizes |= {"attention.head_count_kv": 1, "attention.key_length": WIDTH}
    for key, value in (sizes | {"attention.value_length": WIDTH} | settings).items():
        name = key[1:] if key[0] == "/" else f"{architecture}.{key}"
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.kv_data[0].pop(name, None)
        writer.add_key_value(name, value, kind)
    shapes = {f"blk.{n}.{name}": shape for n, e in enumerate(layers) for name, shape in e.items()}
    random, tensors = np.random.default_rng(len(shapes)), {}
    for name, shape in (shapes | {"output_norm.weight": (width,)} | others).items():
        if isinstance(shape, np.ndarray):
            writer.add_tensor(name, shape)
        elif "norm.weight" in name or "scale" in name or "rope_freqs" in name:
            tensors[name] = np.ones(shape)
        else:
            tensors[name] = random.normal(0, 1 if "embd" in name else 0.25, shape)
    if (last := tensors.get("output.weight", tensors.get("token_embd.weight"))) is not None:
        likely = np.isin(others.get("d2t", np.arange(len(last))), LIKELY)
        last[:3], pair = 0, random.normal(0, 1, (2, width))
        last *= 0.02 / last.std()
        last[likely] = [*pair, *-pair]
    return tiny.write(path, writer, tensors)


def write_target(path, architecture="llama"):
    return write(path, architecture, [LAYER] * 4, ENDS, {})


def write_eagle(path, layers=(0, 1, 3), target_width=WIDTH, subset=False, words=WORDS):
    layer = LAYER | {f"attn_{name}.weight": (WIDTH, 2 * WIDTH) for name in "qkv"}
    others = {"fc.weight": (WIDTH, 3 * target_width)}
    if subset:
        others |= {"d2t": np.arange(260, VOCABULARY), "output.weight": (VOCABULARY - 260, WIDTH)}
    settings = {"target_layers": list(layers), "target_hidden_size": target_width}
    return write(
        path, "eagle3", [layer | {"attn_norm_2.weight": LINE}], others, settings, words=words
    )


def write_dflash(path, variant="dflash", layers=(1, 3), **changes):
    others = {"fc.weight": (WIDTH, len(layers) * WIDTH), "enc.output_norm.weight": LINE}
    settings = {"target_layers": list(layers), "block_size": BLOCK}
    settings["/tokenizer.ggml.mask_token_id"] = 319
    layer = LAYER | NORMED_HEADS
    if variant == "dspark":
        others |= {f"markov_w{n}.weight": (VOCABULARY, RANK) for n in (1, 2)}
        others["conf_proj.weight"] = (1, WIDTH + RANK)
    if variant == "dflash2":
        settings |= {"selector_rank": RANK, "selector_top_k": CHOICES}
        settings |= {"conv_kernel_size": 2, "conv_group_size": 16}
        others |= {f"selector_{e}cessor.weight": (VOCABULARY, RANK) for e in ("prede", "suc")}
        others["selector_hidden.weight"] = (RANK, WIDTH)
        for part in "attn", "ffn":
            layer |= {f"{part}_conv_base": (2, 2, WIDTH), f"{part}_conv_proj.weight": (8, WIDTH)}
    if variant == "lilicorr":
        sizes = {"hidden_size": WIDTH, "candidate_topk": CHOICES, "num_heads": 1, "num_layers": 1}
        sizes |= {"vector_eps": 1e-6, "logit_scale": 4.0, "factor_dim": RANK}
        settings |= {f"/lilicorr.{k}": v for k, v in (sizes | {"mlp_hidden_size": WIDTH}).items()}
        others |= _lilicorr_scorer()
    settings = {key: value for key, value in (settings | changes).items() if value is not None}
    return write(path, "dflash", [layer] * 2, others, settings)


def _lilicorr_scorer():
    square, nodes = (WIDTH, WIDTH), (BLOCK - 1) * CHOICES
    linear = {f"lilicorr.{name}_proj": square for name in ("pass_hidden", "context")}
    linear |= {f"lilicorr.{name}_head": (RANK, WIDTH) for name in ("in", "out", "anchor_out")}
    linear |= {f"blk.2.{name}": square for name in ("attn_output", "ffn_up", "ffn_down")}
    linear |= {"blk.3.ffn_norm": (5,), "blk.3.ffn_up": (WIDTH, 5), "blk.3.ffn_down": square}
    linear["lilicorr.layers.0.attn.in_proj"] = (3 * WIDTH, WIDTH)
    linear["lilicorr.factor_input_proj"] = (WIDTH, 3 * WIDTH)
    norms = ["blk.2.attn_norm", "blk.2.ffn_norm", "lilicorr.output_norm", "lilicorr.anchor_norm"]
    return {
        **{f"{name}.weight": shape for name, shape in linear.items()},
        **{f"{name}.bias": shape[:1] for name, shape in linear.items()},
        **{f"{name}.weight": LINE for name in norms},
        "lilicorr.slot_embedding.weight": (BLOCK - 1, WIDTH),
        "lilicorr.rank_embedding.weight": (CHOICES, WIDTH),
        "lilicorr.attention_bias.bias": (1, nodes, nodes),
    }


_WINDOWS = {
    "attention.sliding_window": 24,
    "attention.key_length_swa": WIDTH,
    "attention.value_length_swa": WIDTH,
    "attention.sliding_window_pattern": [True, False],
}
_GEMMA_NORMS = ("attn", "ffn", "post_attention", "post_ffw")
_ROPE = {"rope_freqs.weight": (WIDTH // 2,)}


def write_gemma(path):
    layer = LAYER | NORMED_HEADS | {f"{name}_norm.weight": LINE for name in _GEMMA_NORMS}
    settings = _WINDOWS | {"embedding_length_per_layer_input": 0}
    return write(path, "gemma4", [layer] * 2, ENDS | _ROPE, settings)


def write_assistant(path, width=2 * WIDTH):
    layer = {f"{name}_norm.weight": (width,) for name in _GEMMA_NORMS}
    layer |= {f"{name}.weight": (WIDTH, width) for name in ("attn_q", "ffn_gate", "ffn_up")}
    layer |= {f"{name}.weight": (width, WIDTH) for name in ("attn_output", "ffn_down")}
    layer |= {"attn_q_norm.weight": LINE, "layer_output_scale.weight": (1,)}
    others = _ROPE | {"token_embd.weight": (VOCABULARY, width)}
    others["nextn.pre_projection.weight"] = (width, 2 * WIDTH)
    others["nextn.post_projection.weight"] = (WIDTH, width)
    settings = _WINDOWS | {"embedding_length_out": WIDTH, "nextn_predict_layers": 2}
    return write(path, "gemma4-assistant", [layer] * 2, others, settings, width)


def write_step(path, stages=3):
    """It holds a head for each position of a draft."""
    wiring = {"nextn.eh_proj.weight": (WIDTH, 2 * WIDTH)}
    wiring |= {"nextn.enorm.weight": LINE, "nextn.hnorm.weight": LINE}
    settings = {"attention.sliding_window": 24, "expert_feed_forward_length": WIDTH}
    settings["attention.sliding_window_pattern"] = [True, False, *[True] * stages]
    settings["nextn_predict_layers"] = stages
    return write(path, "step35", [LAYER] * 2 + [LAYER | wiring] * stages, ENDS, settings)


PAIRS = {
    "mtp": (
        lambda path: families.write_qwen(path),
        lambda path: families.write_qwen(path, head=True, trunk=False),
    ),
    "mtp-gemma": (write_gemma, write_assistant),
    "mtp-chained": (write_step, None),
    "eagle3": (write_target, write_eagle),
    "eagle3-subset": (write_target, lambda path: write_eagle(path, subset=True)),
    **{
        name: (write_target, lambda path, name=name: write_dflash(path, name))
        for name in ("dflash", "dspark", "dflash2", "lilicorr")
    },
}
"""Each name starts with llama-server's for that kind."""
