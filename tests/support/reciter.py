"""A real GGUF that recites: what it wants to say depends only on the position in the text.

So any server can be made to write a chosen reply, through its own grammar and parser. Where a
grammar forbids the next token, or the reply is over, the model's choice is to end.
"""

import re

import gguf
import numpy as np

from support import tiny

END = 2
_WIDTH = 64
_CONTROL = r"<\|[^\s<>|'\"]+\|?>|<[\w/]+\|>|<｜[^<>｜]+｜>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
_USER_DEFINED = r"</?(?:think|tool_call|tool_response|seed:think|seed:tool_call)>"
_WORDS = ["▁", "ci", "ty", "city", "da", "ys", "days", "na", "me", "name", "we", "at", "er"]


def markers_of(template):
    """The template's special tokens, as a vocabulary made for it would have them."""
    kinds = {_CONTROL: gguf.TokenType.CONTROL, _USER_DEFINED: gguf.TokenType.USER_DEFINED}
    return {each: kind for found, kind in kinds.items() for each in re.findall(found, template)}


def write_model(path, template, replies=None, context=64):
    """`replies` holds the tokens of each reply, by the length of its prompt."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= dict.fromkeys(_WORDS, kinds.NORMAL) | markers_of(template)
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(1)
    writer.add_context_length(context)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list([*tokens])
    writer.add_token_types([*tokens.values()])
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_chat_template(template)

    random = np.random.default_rng(0)
    codes = random.permuted(np.tile([1.0, -1.0], (len(tokens), _WIDTH // 2)), axis=1)
    positions = np.tile(codes[END], (context, 1))
    for start, reply in (replies or {}).items():
        positions[start - 1 : start - 1 + len(reply)] = codes[reply] + 0.75 * codes[END]
    tensors = {"token_embd.weight": 0 * codes, "position_embd.weight": positions}
    tensors["output.weight"] = codes + random.normal(0, 0.02, codes.shape)  # No two scores tie.
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        tensors |= {f"{name}.weight": np.ones(_WIDTH), f"{name}.bias": np.zeros(_WIDTH)}
    for name, rows in {"attn_qkv": 3, "attn_output": 1, "ffn_up": 1, "ffn_down": 1}.items():
        tensors[f"blk.0.{name}.weight"] = np.zeros((rows * _WIDTH, _WIDTH))
        tensors[f"blk.0.{name}.bias"] = np.zeros(rows * _WIDTH)
    return tiny.write(path, writer, tensors)
