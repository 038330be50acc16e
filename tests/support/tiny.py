"""Real GGUF files with random weights, for what no small public model offers."""

import gguf
import numpy as np

WIDTH = 32
WORDS = [f"▁w{number}" for number in range(61)]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
VOCABULARY = 3 + 256 + len(WORDS)


def write_llama(path, *, words=WORDS, padding=0, context=4096, template=None, split=0, extra=None):
    """Padding tokens get large weights, so that the model would choose them if it were let."""
    writer = start(path, "llama", words, padding, context, split)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    if template:
        writer.add_chat_template(template)
    if extra:
        extra(writer)
    names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {f"{name}.weight": (WIDTH, WIDTH) for name in names} | {"ffn_norm.weight": (WIDTH,)}
    return _finish(path, writer, shapes, 3 + 256 + len(words), padding)


def write_mamba(path):
    inner, state, rank, kernel = 2 * WIDTH, 16, 4, 4
    writer = start(path, "mamba", WORDS)
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    return _finish(path, writer, mamba_shapes(inner, state, rank, kernel), VOCABULARY, 0)


def mamba_shapes(inner, state, rank, kernel):
    return {
        "ssm_in.weight": (2 * inner, WIDTH),
        "ssm_conv1d.weight": (inner, kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, state),
        "ssm_d": (inner,),
        "ssm_out.weight": (WIDTH, inner),
    }


def start(path, architecture, words, padding=0, context=4096, split=0, layers=1):
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    kinds = gguf.TokenType
    tokens = [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)]
    tokens += [(f"<0x{byte:02X}>", kinds.BYTE) for byte in range(256)]
    tokens += [(word, kinds.NORMAL) for word in words]
    tokens += [(f"[PAD{number}]", kinds.UNUSED) for number in range(padding)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([spelling for spelling, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_scores([0.0] * len(tokens))
    return writer


def _finish(path, writer, shapes, vocabulary, padding):
    random = np.random.default_rng(0)
    tensors = {f"blk.0.{name}": random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    if "blk.0.ssm_a" in tensors:  # A state that does not decay would overflow.
        tensors["blk.0.ssm_a"] = -abs(tensors["blk.0.ssm_a"])
    tensors["blk.0.attn_norm.weight"] = tensors["output_norm.weight"] = np.ones(WIDTH)
    for name in "token_embd.weight", "output.weight":
        real = random.normal(0, 1, (vocabulary, WIDTH))
        tensors[name] = np.vstack([real, np.random.default_rng(1).normal(0, 9, (padding, WIDTH))])
    return write(path, writer, tensors)


def write(path, writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
