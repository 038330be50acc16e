"""Writes a slab: a few layers of a large model's shapes, with random weights, to time passes on.

Run it with `.venv/bin/python benchmarks/slab.py PATH TYPE`. The slab is two layers of Llama 3's 8B,
or with `--hybrid` four of Qwen3.5's 9B: three gated delta-nets and one of attention.
"""

from pathlib import Path

import click
import gguf
import numpy as np

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.ggml.graph import quantise, row_bytes

Shapes = dict[str, tuple[int, ...]]

WIDTH = 4096
VOCABULARY = 1024
NOISE_SHAPE = (1021, 256)
"""These weights are quantised once, and repeated to fill every matrix."""
NOT_MATRICES = ("ssm_conv1d.weight",)


def feed_forward(size: int) -> Shapes:
    return {
        "ffn_gate.weight": (size, WIDTH),
        "ffn_up.weight": (size, WIDTH),
        "ffn_down.weight": (WIDTH, size),
    }


def attention(
    writer: gguf.GGUFWriter, heads: int, cache_heads: int, head_size: int, is_gated: bool
) -> Shapes:
    writer.add_head_count(heads)
    writer.add_head_count_kv(cache_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    return {
        "attn_q.weight": ((1 + is_gated) * heads * head_size, WIDTH),
        "attn_k.weight": (cache_heads * head_size, WIDTH),
        "attn_v.weight": (cache_heads * head_size, WIDTH),
        "attn_output.weight": (WIDTH, heads * head_size),
    }


def delta_net(writer: gguf.GGUFWriter, heads: int, key_heads: int, size: int) -> Shapes:
    kernel = 4
    channels = (heads + 2 * key_heads) * size
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(heads * size)
    writer.add_ssm_state_size(size)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(key_heads)
    return {
        "attn_qkv.weight": (channels, WIDTH),
        "attn_gate.weight": (heads * size, WIDTH),
        "ssm_conv1d.weight": (channels, kernel),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta.weight": (heads, WIDTH),
        "ssm_alpha.weight": (heads, WIDTH),
        "ssm_norm.weight": (size,),
        "ssm_out.weight": (WIDTH, heads * size),
    }


def llama_layers(writer: gguf.GGUFWriter) -> list[Shapes]:
    writer.add_feed_forward_length(14336)
    layer: Shapes = {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
    layer |= attention(writer, heads=32, cache_heads=8, head_size=128, is_gated=False)
    return [layer | feed_forward(14336)] * 2


def qwen_layers(writer: gguf.GGUFWriter) -> list[Shapes]:
    writer.add_feed_forward_length(12288)
    writer.add_full_attention_interval(4)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    common: Shapes = {"attn_norm.weight": (WIDTH,), "post_attention_norm.weight": (WIDTH,)}
    common |= feed_forward(12288)
    recurrent = common | delta_net(writer, heads=32, key_heads=16, size=128)
    full = common | attention(writer, heads=16, cache_heads=4, head_size=256, is_gated=True)
    full |= {"attn_q_norm.weight": (256,), "attn_k_norm.weight": (256,)}
    return [recurrent, recurrent, recurrent, full]


def add_vocabulary(writer: gguf.GGUFWriter) -> None:
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"word{number}": kinds.NORMAL for number in range(len(tokens), VOCABULARY)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * VOCABULARY)


def write_slab(path: Path, type_name: str, *, is_hybrid: bool = False) -> Path:
    writer = gguf.GGUFWriter(path, "qwen35" if is_hybrid else "llama")
    layers = qwen_layers(writer) if is_hybrid else llama_layers(writer)
    writer.add_block_count(len(layers))
    writer.add_context_length(2**17)
    writer.add_embedding_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    add_vocabulary(writer)

    shapes: Shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (VOCABULARY, WIDTH))
    shapes["output_norm.weight"] = (WIDTH,)
    for number, layer in enumerate(layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    noise = np.random.default_rng(0).standard_normal(NOISE_SHAPE, np.float32) / np.float32(50)
    blocks = quantise(noise, type_name)
    for name, shape in shapes.items():
        if len(shape) == 2 and not name.endswith(NOT_MATRICES):
            matrix = np.resize(blocks, (shape[0], row_bytes(type_name, shape[1])))
            writer.add_tensor(name, matrix, raw_dtype=gguf.GGMLQuantizationType[type_name.upper()])
        else:  # A state that does not decay would overflow.
            writer.add_tensor(name, np.full(shape, -1 if "ssm_a" in name else 1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.argument("type_name", metavar="TYPE", type=click.Choice(native.TYPES, case_sensitive=False))
@click.option("--hybrid", is_flag=True)
def main(path: Path, type_name: str, hybrid: bool) -> None:
    write_slab(path, type_name, is_hybrid=hybrid)


if __name__ == "__main__":
    main()
