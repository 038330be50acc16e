"""A real GGUF whose next token depends only on its last, so that it recites what it is given."""

import gguf
import numpy as np

from support import tiny

END = 2
_FIRST = 3 + 256
_SURE, _LIKELY = 60.0, 20.0


class ScriptedModel:
    """It recites its first script, or the one that `bias` picks. Each piece is one token."""

    def __init__(self, path, scripts, template=None, context=4096, words=()):
        self.path, self._starts = path, {}
        pieces = list(dict.fromkeys(piece for script in scripts.values() for piece in script))
        assert len(pieces) < tiny.WIDTH
        writer = tiny.start(path, "llama", [*pieces, *tiny.WORDS, *words], context=context)
        kinds = writer.kv_data[0]["tokenizer.ggml.token_type"].value
        kinds[_FIRST : _FIRST + len(pieces)] = [gguf.TokenType.USER_DEFINED] * len(pieces)
        writer.add_feed_forward_length(tiny.WIDTH)
        writer.add_head_count(1)
        if template:
            writer.add_chat_template(template)
        # Each piece has an axis of its own, and all other tokens share the last.
        axes = np.full(len(kinds), tiny.WIDTH - 1)
        axes[_FIRST : _FIRST + len(pieces)] = range(len(pieces))
        logits = np.zeros((len(kinds), tiny.WIDTH))
        for name, script in scripts.items():
            tokens = [_FIRST + pieces.index(piece) for piece in script]
            logits[tokens[0], -1] = max(logits[tokens[0], -1], _LIKELY + 5 * (not self._starts))
            logits[[*tokens[1:], END], axes[tokens]] = _SURE
            self._starts[name] = tokens[0]
        square, ones = np.zeros((tiny.WIDTH, tiny.WIDTH)), np.ones(tiny.WIDTH)
        mixers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
        tensors = {f"blk.0.{name}.weight": square for name in mixers}
        tensors |= dict.fromkeys(["blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"], ones)
        tensors["token_embd.weight"] = np.eye(tiny.WIDTH)[axes]
        tensors["output_norm.weight"] = ones / tiny.WIDTH**0.5
        tiny.write(path, writer, tensors | {"output.weight": logits})

    def bias(self, name):
        return {"logit_bias": {str(self._starts[name]): _LIKELY}}


def call(name, arguments):
    """The pieces of one call, in the Hermes format."""
    cut = arguments.rindex('"')  # Here a grammar forces nothing, and so no other tokens.
    head = f'<tool_call>\n{{"name": "{name}", "arguments": '
    return [head + arguments[:cut], f"{arguments[cut:]}}}\n</tool_call>"]
