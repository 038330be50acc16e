"""Opens a llama.cpp context, and learns from its log what the devices turned out to support."""

from collections.abc import Callable
from typing import NamedTuple

import llama_cpp

from spectune.runtime.backends.llama import common, library
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.backends.llama.outputs import Outputs
from spectune.runtime.errors import SpectuneError

FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}


class Opened(NamedTuple):
    handle: llama_cpp.llama_context_p
    outputs: Outputs
    skips_idle_cells: bool


def open_with_outputs(
    weights: Weights, params: llama_cpp.llama_context_params, make_outputs: Callable[[], Outputs]
) -> Opened:
    """Opens a context, and opens it again if "auto" finds that the device has no flash attention.

    By then llama.cpp has laid the cache out for flash attention. A head that shares the cache,
    as Gemma 4's does, would read its values transposed.
    """
    outputs = make_outputs()
    outputs.configure(params)
    with library.listening() as lines:
        handle = open_handle(weights, params)
    log = "".join(lines)
    if "Flash Attention not supported" not in log:
        return Opened(handle, outputs, "Flash Attention over K/V rows enabled" in log)
    llama_cpp.llama_free(handle)
    outputs.close()  # A sampler serves only one context.
    params.flash_attn_type = FLASH_ATTENTION["off"]
    return open_with_outputs(weights, params, make_outputs)


def open_handle(
    weights: Weights, params: llama_cpp.llama_context_params
) -> llama_cpp.llama_context_p:
    common.function("spectune_clear_lazily", None)()
    library.take_error()
    handle: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(
        weights.handle, params
    )
    if not handle:
        raise SpectuneError(
            f"Could not make a context of {params.n_ctx} tokens for {weights.path}: "
            f"{library.take_error()}. Try a smaller -c or -cd, or fewer GPU layers."
        )
    return handle
