"""Ways to run one product or one attention, and what float64 says they should give."""

import ctypes
import runpy
import subprocess
from dataclasses import dataclass

import numpy as np

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.ggml.graph import Graph, quantise, row_bytes
from spectune.runtime.backends.llama.ggml.matrix import TypeTraits
from spectune.runtime.backends.llama.library import ggml, tensor_type
from support.daemon import ROOT

BUILD = runpy.run_path(str(ROOT / "native/build.py"))
HALF_SCALES_AT = {
    **dict.fromkeys(["q5_1", "q4_1", "q5_K", "q4_K"], (0, 2)),
    "q6_K": (208,),
    "q3_K": (108,),
    "q2_K": (80, 82),
    "tq2_0": (64,),
    "tq1_0": (52,),
    "nvfp4": (),
}
"""Where a block has 16-bit floats, unless that is only at its start."""
FLOATS = ("f32", "f16", "bf16", "f8_e4m3")
TYPES = (*native.TYPES, "f32")


def block_of(type_name):
    """Its weights, and its bytes. Floats count in thirty-twos, as activations do."""
    weights = ggml("ggml_blck_size", ctypes.c_int64, ctypes.c_int)(tensor_type(type_name))
    return max(weights, 32), row_bytes(type_name, max(weights, 32))


def random_blocks(random, type_name, rows, blocks, *, fill=None, scales=(1e-3, 0.02, -0.3)):
    """Any bytes at all are valid weights, so long as the scales are finite."""
    weights, size = block_of(type_name)
    chosen = random.choice(np.float16(scales), (rows, blocks, 2))
    if type_name in FLOATS:
        values = np.float32(random.uniform(-1, 1, (rows, blocks, weights)) * chosen[..., :1])
        most = 448 if type_name == "f8_e4m3" else 65504
        return quantise(values.clip(-most, most).reshape(rows, -1), type_name)
    made = random.integers(0, 256, (rows, blocks, size), np.uint8)
    if fill is not None:
        made[:] = fill
    if type_name == "mxfp4":
        made[..., 0] = 128 + np.frexp(chosen[..., 0])[1]
    elif type_name == "iq1_m":  # The scale is in the top nibbles of the last four pairs of bytes.
        nibbles = chosen[..., :1].view(np.uint16) >> np.uint16([0, 4, 8, 12]) & 15
        made[..., 49::2] = made[..., 49::2] & 15 | nibbles << 4
    else:
        for number, at in enumerate(HALF_SCALES_AT.get(type_name, (0,))):
            made[..., at : at + 2] = chosen[..., number : number + 1].view(np.uint8)
    return made.reshape(rows, -1)


def dequantised(blocks, type_name):
    """By ggml's own reference, which goes weight by weight."""
    if type_name == "f32":
        return np.float64(blocks.view(np.float32))
    find = ggml("ggml_get_type_traits", ctypes.POINTER(TypeTraits), ctypes.c_int)
    traits = find(tensor_type(type_name)).contents
    columns = blocks.shape[-1] // traits.block_bytes * traits.block_size
    blocks = np.ascontiguousarray(blocks)
    values = np.empty((*blocks.shape[:-1], columns), np.float32)
    traits.to_float(blocks.ctypes.data, values.ctypes.data, values.size)
    return np.float64(values)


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
            assert type_name == "f32" or graph.buffer_names == {native.BUFFER_NAME}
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
    """tests/native/driver.cpp, built for one instruction set. It has only one thread."""

    def __init__(self, path, isa, flags=(), compiler=None, emulator=()):
        sources = [each for each in BUILD["KERNEL_SOURCES"] if each.name != "isa.cpp"]
        flags = [*flags, "-O1", "-Werror", f"-DDRIVEN_ISA={isa.name}"]
        flags += BUILD["header_flags"]("ggml/src")
        driver = ROOT / "tests/native/driver.cpp"
        BUILD["build"](path, [driver, *sources], [isa], flags, ["-static"], compiler)
        self.process = subprocess.Popen(
            [*emulator, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def multiply(self, type_name, blocks, tokens, threads=1):
        sizes = np.int32([0, len(blocks), *tokens.shape[::-1]])
        name = type_name.encode().ljust(16, b"\0")
        return self._ask(
            [sizes, np.frombuffer(name, np.uint8), blocks, tokens], (len(tokens), len(blocks))
        )

    def attend(self, case, threads=1):
        sinks = np.float32([] if case.sinks is None else case.sinks)
        (heads, tokens, _), value_size = case.queries.shape, case.values.shape[-1]
        sizes = np.int32([1, heads, tokens, *case.keys.shape, value_size, len(sinks)])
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
