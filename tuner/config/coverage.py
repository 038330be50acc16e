"""How much of a model runs on our own kernels, and what that promises."""

import math

from pydantic import BaseModel


class Coverage(BaseModel):
    weight_bytes: int
    """The size of the matrices that a pass multiplies by, wherever they are."""
    own_bytes: int
    own_share: float
    is_same_text: bool
    """Whether the model gives the same text at any width."""
    reason: str | None = None
    """Why it may not."""

    @property
    def percentage(self) -> str:
        """It is rounded down, so that 100% means all."""
        return f"{math.floor(1000 * self.own_share) / 10:g}%"

    def __str__(self) -> str:
        share = f"{self.percentage} of the weights run on own kernels"
        if self.is_same_text:
            return f"{share}; the text is the same at any width"
        return f"{share}; the text may vary with the width: {self.reason}"
