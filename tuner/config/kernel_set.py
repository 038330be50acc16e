"""Which CPU kernels a model runs on."""

from typing import Literal

from pydantic import BaseModel


class KernelSet(BaseModel):
    """What runs a model's products and attention on the CPU."""

    name: Literal["own", "stock"] = "stock"
    instructions: str | None = None
    """For own kernels, the instruction set."""
    reason: str | None = None
    """For stock, why."""

    def __str__(self) -> str:
        detail = self.instructions or self.reason
        return f"{self.name} ({detail})" if detail else self.name
