"""Works out a model's `Coverage` from where llama.cpp has put its tensors."""

from spectune.runtime.backends.llama import native
from spectune.runtime.backends.llama.devices.device import HOST
from spectune.runtime.backends.llama.model.placed import PlacedTensor, multiplied, placed_tensors
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.tuner.config.coverage import Coverage

_WITHOUT_FLASH_ATTENTION = {"grok"}
"""llama.cpp turns it off for these architectures, whatever is asked."""


def coverage_of(weights: Weights, flash_attn: str) -> Coverage:
    """The weights may be a dry run's."""
    matrices = multiplied(placed_tensors(weights))
    others = [matrix for matrix in matrices if not (weights.instructions and _is_ours(matrix))]
    weight_bytes = sum(matrix.size_bytes for matrix in matrices)
    own_bytes = weight_bytes - sum(matrix.size_bytes for matrix in others)
    reasons = _reasons(weights, others, flash_attn)
    return Coverage(
        weight_bytes=weight_bytes,
        own_bytes=own_bytes,
        own_share=own_bytes / max(weight_bytes, 1),
        is_same_text=not reasons,
        reason="; ".join(reasons) or None,
    )


def _is_ours(matrix: PlacedTensor) -> bool:
    """Our kernels multiply by f32 where it lies."""
    if matrix.type_name == "f32":
        return matrix.device == HOST
    return matrix.buffer_name == native.BUFFER_NAME


def _reasons(weights: Weights, others: list[PlacedTensor], flash_attn: str) -> list[str]:
    """Returns all that stands against the same text. `others` are the matrices not ours."""
    reasons = []
    devices = {*weights.device_names, *(matrix.device for matrix in others)} - {HOST}
    if devices:
        reasons.append(f"it has weights on {', '.join(sorted(devices))}")
    if not weights.instructions:
        return reasons or ["it runs on stock kernels"]
    if flash_attn == "off" or weights.architecture in _WITHOUT_FLASH_ATTENTION:
        reasons.append("flash attention is off")
    elif weights.has_alibi:
        reasons.append("stock kernels run its attention, which has ALiBi")
    if left := {_kind(matrix) for matrix in others if matrix.device == HOST}:
        reasons.append(f"stock kernels multiply its {', '.join(sorted(left))}")
    return reasons


def _kind(matrix: PlacedTensor) -> str:
    """Names what kept a matrix from our kernels: its type, or else its shape and buffer."""
    noun = "stacks" if matrix.stacked_matrices > 1 else "matrices"
    if matrix.type_name in native.TYPES:
        return f"{matrix.type_name} {noun} in the buffer {matrix.buffer_name}"
    return f"{matrix.type_name} {noun}"
