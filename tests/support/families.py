"""Tiny models of each kind of memory. They share the vocabulary of `tiny`."""

import gguf
import numpy as np

from support import tiny
from support.exact import HAS_GPU
from support.tiny import VOCABULARY, WIDTH, WORDS

WINDOW = 8
SQUARE, LINE = (WIDTH, WIDTH), (WIDTH,)
DENSE = {f"ffn_{name}.weight": SQUARE for name in ("gate", "up", "down")}
NORMED_HEADS = {"attn_q_norm.weight": LINE, "attn_k_norm.weight": LINE}


def attention(head=WIDTH):
    shapes = {f"attn_{name}.weight": (head, WIDTH) for name in "qkv"}
    return shapes | {"attn_output.weight": (WIDTH, head), "attn_norm.weight": LINE}


def write_deep(path, layers=4, head=WIDTH):
    """Enough layers to share out. A wide head makes the cache large and leaves the file small."""
    writer = start(path, "llama", layers)
    writer.add_key_length(head)
    writer.add_value_length(head)
    return finish(path, writer, [attention(head) | DENSE | {"ffn_norm.weight": LINE}] * layers)


def write_two_headed(path, head=64):
    """llama.cpp splits attention by its heads.

    It aborts on a model that has only one, or whose heads are too narrow for flash attention.
    """
    writer = start(path, "llama", 2, heads=2, cache_heads=2)
    writer.add_key_length(head)
    writer.add_value_length(head)
    return finish(path, writer, [attention(2 * head) | DENSE | {"ffn_norm.weight": LINE}] * 2)


def write_sliding(path, window=WINDOW):
    writer = start(path, "gemma3", 2)
    writer.add_sliding_window(window)
    writer.add_sliding_window_pattern(2)
    norms = {f"{name}_norm.weight": LINE for name in ("post_attention", "ffn", "post_ffw")}
    return finish(path, writer, [attention() | NORMED_HEADS | DENSE | norms] * 2)


def write_alibi(path):
    """Its attention knows positions only by a bias."""
    layer = attention() | DENSE | {"ffn_norm.weight": LINE}
    return finish(path, start(path, "refact", 1), [layer])


def write_experts(path, experts=4, used=None):
    writer = start(path, "llama", 2)
    writer.add_expert_count(experts)
    # A GPU's rounding can tip the router, and another expert moves a logit as a wrong state would.
    writer.add_expert_used_count(used or (experts if HAS_GPU else 2))
    shapes = {f"ffn_{name}_exps.weight": (experts, *SQUARE) for name in ("gate", "up", "down")}
    shapes |= {"ffn_gate_inp.weight": (experts, WIDTH), "ffn_norm.weight": LINE}
    return finish(path, writer, [attention() | shapes] * 2)


def write_latent(path, heads=3, rank=64, rotated=16, value=24):
    """Latent attention, whose heads each have their own matrix of a stack."""
    writer = start(path, "deepseek2", 2, heads=heads)
    writer.add_leading_dense_block_count(2)
    writer.add_expert_feed_forward_length(WIDTH)
    writer.add_expert_shared_count(0)
    writer.add_q_lora_rank(0)
    writer.add_kv_lora_rank(rank)
    writer.add_rope_dimension_count(rotated)
    writer.add_key_length(rank + rotated)
    writer.add_value_length(rank)
    writer.add_key_length_mla(WIDTH + rotated)
    writer.add_value_length_mla(value)
    layer = DENSE | {
        "attn_norm.weight": LINE,
        "ffn_norm.weight": LINE,
        "attn_q.weight": (heads * (WIDTH + rotated), WIDTH),
        "attn_kv_a_mqa.weight": (rank + rotated, WIDTH),
        "attn_kv_a_norm.weight": (rank,),
        "attn_k_b.weight": (heads, rank, WIDTH),
        "attn_v_b.weight": (heads, value, rank),
        "attn_output.weight": (WIDTH, heads * value),
    }
    return finish(path, writer, [layer] * 2)


def write_jamba(path):
    """A hybrid that llama.cpp keeps no snapshots for."""
    inner, state, rank, kernel = 2 * WIDTH, 16, 4, 4
    writer = start(path, "jamba", 2, cache_heads=[0, 1])
    _add_state(writer, kernel, inner, state, rank)
    recurrent = tiny.mamba_shapes(inner, state, rank, kernel) | {
        "attn_norm.weight": LINE,
        "ssm_dt_norm.weight": (rank,),
        "ssm_b_norm.weight": (state,),
        "ssm_c_norm.weight": (state,),
    }
    common = DENSE | {"ffn_norm.weight": LINE}
    return finish(path, writer, [recurrent | common, attention() | common])


def write_qwen(path, *, head=False, lists_head=False, trunk=True, state=16):
    """A hybrid that it does keep snapshots for, with a multi-token-prediction head if asked."""
    heads, kernel = 2, 4
    inner, convolved = state * heads, state * (2 + heads)
    writer = start(path, "qwen35", 2 + (head or lists_head))
    _add_state(writer, kernel, inner, state, heads)
    writer.add_ssm_group_count(1)
    writer.add_full_attention_interval(2)
    writer.add_rope_dimension_sections([6, 5, 5, 0])
    if head or lists_head:
        writer.add_nextn_predict_layers(1)
    common = DENSE | {"attn_norm.weight": LINE, "post_attention_norm.weight": LINE}
    recurrent = common | {
        "attn_qkv.weight": (convolved, WIDTH),
        "attn_gate.weight": (inner, WIDTH),
        "ssm_conv1d.weight": (convolved, kernel),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta.weight": (heads, WIDTH),
        "ssm_alpha.weight": (heads, WIDTH),
        "ssm_norm.weight": (state,),
        "ssm_out.weight": (WIDTH, inner),
    }
    gated = common | attention() | NORMED_HEADS | {"attn_q.weight": (2 * WIDTH, WIDTH)}
    predictor = gated | {
        "nextn.eh_proj.weight": (WIDTH, 2 * WIDTH),
        "nextn.enorm.weight": LINE,
        "nextn.hnorm.weight": LINE,
    }
    # Small layers leave the next token mostly to the last one, which a head can then foresee.
    layers = [recurrent, gated] if trunk else [{}, {}]
    return finish(path, writer, [*layers, *[predictor] * head], spread=0.1)


WRITERS = {
    "sliding-window": write_sliding,
    "recurrent": tiny.write_mamba,
    "hybrid": write_jamba,
    "hybrid-with-snapshots": write_qwen,
    "experts": write_experts,
}


def start(path, architecture, layers, heads=1, cache_heads=1):
    writer = tiny.start(path, architecture, WORDS, layers=layers)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(heads)
    writer.add_head_count_kv(cache_heads)
    return writer


def _add_state(writer: gguf.GGUFWriter, kernel, inner, state, rank):
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)


def finish(path, writer, layers, spread=0.2):
    random = np.random.default_rng(0)
    names = ["token_embd.weight", "output.weight"]
    tensors = {name: random.normal(0, 1, (VOCABULARY, WIDTH)) for name in names}
    tensors["output.weight"][:3] = 0  # So that no answer ends early.
    tensors["output_norm.weight"] = np.ones(WIDTH)
    for number, shapes in enumerate(layers):
        for name, shape in shapes.items():
            values = random.normal(0, spread, shape)
            if "norm" in name:
                values = np.ones(shape)
            elif name == "ssm_a":  # A state that does not decay would overflow.
                values = -abs(values)
            elif "eh_proj" in name:
                values = values / 4 + np.eye(*shape)
            tensors[f"blk.{number}.{name}"] = values
    return tiny.write(path, writer, tensors)
