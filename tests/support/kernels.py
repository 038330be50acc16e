"""Ways to run one product or one attention, and what float64 says they should give."""

import runpy
import subprocess
from dataclasses import dataclass

import gguf
import numpy as np

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.ggml.graph import Graph
from spectune.runtime.backends.llama.library import ggml
from support.daemon import ROOT

BUILD = runpy.run_path(str(ROOT / "native/build.py"))
SCALE_OFFSETS = {
    "q8_0": [0],
    "q4_0": [0],
    "q5_0": [0],
    "q4_K": [0, 2],
    "q5_K": [0, 2],
    "q6_K": [208],
}


def block_of(type_name):
    """Its weights, and its bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name.upper()]]


def random_blocks(random, type_name, rows, blocks, *, fill=None, scales=(1e-3, 0.02, -0.3)):
    """Any bytes at all are valid weights, so long as the scales are finite."""
    made = random.integers(0, 256, (rows, blocks, block_of(type_name)[1]), np.uint8)
    if fill is not None:
        made[:] = fill
    for at in SCALE_OFFSETS[type_name]:
        made[..., at : at + 2] = random.choice(np.float16(scales), (rows, blocks, 1)).view(np.uint8)
    return made.reshape(rows, -1)


def dequantised(blocks, type_name):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name.upper()]).astype(np.float64)


@dataclass
class Attention:
    queries: np.ndarray
    """[head, token, size]"""
    keys: np.ndarray
    values: np.ndarray
    """[head, cell, size]"""
    mask: np.ndarray
    """[token, cell]"""
    scale: float = 0.125
    softcap: float = 0.0
    sinks: np.ndarray | None = None

    def reference(self):
        """[token, head, size]"""
        sharing = len(self.queries) // len(self.keys)
        keys, values = (np.float64(each).repeat(sharing, 0) for each in (self.keys, self.values))
        scores = self.queries @ keys.swapaxes(1, 2) * self.scale
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        scores += self.mask
        sinks = -1e300 if self.sinks is None else np.float64(self.sinks)[:, None, None]
        peak = np.maximum(scores.max(-1, keepdims=True), sinks)
        weights = np.exp(scores - peak)
        weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - peak)
        return (weights @ values).swapaxes(0, 1)


class InGgml:
    def __init__(self, instructions):
        self.instructions = instructions

    def multiply(self, type_name, blocks, tokens, threads=1):
        with Graph(self.instructions, threads) as graph:
            product = graph.call("mul_mat", graph.weights(blocks, type_name), graph.tensor(tokens))
            assert graph.buffer_names == {native.BUFFER_NAME}
            return graph.evaluate(product).reshape(*tokens.shape[:-1], -1)

    def attend(self, case, threads=1):
        with Graph(self.instructions, threads) as graph:
            inputs = map(graph.tensor, (case.queries, case.keys, case.values, case.mask))
            result = graph.call("flash_attn_ext", *inputs, case.scale, 0.0, case.softcap)
            if case.sinks is not None:
                add_sinks = ggml("ggml_flash_attn_ext_add_sinks", None, *[np.ctypeslib.c_intp] * 2)
                add_sinks(result, graph.tensor(case.sinks))
            return graph.evaluate(result).reshape(len(case.mask), len(case.queries), -1)


class InDriver:
    """tests/native/driver.cpp, built for one instruction set."""

    def __init__(self, path, isa, flags=(), compiler=None, emulator=()):
        sources = [each for each in BUILD["KERNEL_SOURCES"] if each.name != "isa.cpp"]
        flags = [*flags, "-O1", "-Werror", f"-DDRIVEN_ISA={isa.name}"]
        driver = ROOT / "tests/native/driver.cpp"
        BUILD["build"](path, [driver, *sources], [isa], flags, ["-static"], compiler)
        self.process = subprocess.Popen(
            [*emulator, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def multiply(self, type_name, blocks, tokens, threads=1):
        sizes = [0, threads, native.TYPES.index(type_name), len(blocks), *tokens.shape[::-1]]
        return self._ask([np.int32(sizes), blocks, tokens], (len(tokens), len(blocks)))

    def attend(self, case, threads=1):
        sinks = np.float32([] if case.sinks is None else case.sinks)
        (heads, tokens, _), value_size = case.queries.shape, case.values.shape[-1]
        sizes = np.int32([1, threads, heads, tokens, *case.keys.shape, value_size, len(sinks)])
        arrays = [sizes, np.float32([case.scale, case.softcap]), sinks]
        arrays += [case.queries, case.keys, case.values, case.mask]
        return self._ask(arrays, (tokens, heads, value_size))

    def close(self):
        self.process.communicate()

    def _ask(self, arrays, shape):
        self.process.stdin.write(b"".join(each.tobytes() for each in arrays))
        self.process.stdin.flush()
        answer = self.process.stdout.read(4 * np.prod(shape))
        return np.frombuffer(answer, np.float32).reshape(shape)
