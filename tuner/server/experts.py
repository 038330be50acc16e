"""Finds how a model's matrices divide between its experts and the rest."""

from spectune.runtime.backends.llama.model.placed import multiplied, placed_tensors
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.tuner.policy.costs.experts import Experts


def experts_of(weights: Weights) -> Experts | None:
    """Returns None for a dense model."""
    matrices = multiplied(placed_tensors(weights))
    routed = [matrix for matrix in matrices if matrix.is_routed]
    used = weights.experts_used
    if not routed or not used:
        return None
    expert_bytes = sum(matrix.size_bytes for matrix in routed)
    count = max(matrix.stacked_matrices for matrix in routed)
    return Experts(
        count=count,
        used=min(used, count),
        expert_bytes=expert_bytes,
        other_bytes=sum(matrix.size_bytes for matrix in matrices) - expert_bytes,
    )
