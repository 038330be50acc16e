"""The files that replay reads and `spectune record` writes."""

from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from spectune.runtime.errors import ConfigError
from spectune.runtime.shape import SETTLED
from spectune.tuner.util.reading import parse_json, parse_json_lines, read_text

Token = Annotated[int, Field(ge=0, lt=2**31 - 1)]
Choices = Annotated[list[tuple[Token, Annotated[float, Field(gt=0, le=1)]]], Field(min_length=1)]
Milliseconds = Annotated[float, Field(gt=0)]
Change = tuple[Annotated[float, Field(ge=0)], Annotated[float, Field(ge=0)]]
Curve = Annotated[dict[Annotated[int, Field(ge=1)], Milliseconds], Field(min_length=1)]


class Trace(BaseModel):
    """One prompt, the target's answer, and the draft model's proposal at each of its tokens."""

    version: Literal[1] = 1
    task: str = "default"
    prompt: str = ""
    text: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    """The limit that the answer ran under. By default, the longest answer in the file."""
    temperature: Annotated[float, Field(ge=0)] = 0.0
    prompt_tokens: Annotated[list[Token], Field(min_length=1)]
    output_tokens: Annotated[list[Token], Field(min_length=1)]
    draft_tokens: list[Token] = []
    draft_confidence: list[Annotated[float, Field(ge=0, le=1)]] = []
    target_choices: list[Choices] = []
    """The target's likeliest tokens at each output token. Without them, nothing is recycled."""
    draft_choices: list[Choices] = []
    """The same for the draft model, which are its alternatives in a tree."""
    coupled_choices: list[Choices] = []
    """For a sampled answer, the same once the draft model is given the target's random noise."""

    @model_validator(mode="after")
    def _lines_up(self) -> Self:
        counts = {len(self.draft_tokens), len(self.draft_confidence)}
        if counts not in ({0}, {len(self.output_tokens)}):
            raise ValueError("draft_tokens and draft_confidence need one entry an output token")
        for name in "target_choices", "draft_choices", "coupled_choices":
            if len(getattr(self, name)) not in (0, len(self.output_tokens)):
                raise ValueError(f"{name} needs one entry an output token")
        return self


class CostTable(BaseModel):
    """What a pass costs by batch width, linear between the widths listed and beyond them."""

    model_config = ConfigDict(allow_inf_nan=False)

    version: Literal[1] = 1
    about: str = ""
    verify_ms: Curve
    draft_ms: Curve | None = None
    draft_prefill_ms_per_token: Annotated[float, Field(ge=0)] = 0.0
    """This applies to more tokens at once than `draft_ms` lists."""
    verify_change_ms: Change = (0.0, 0.0)
    draft_change_ms: Change = (0.0, 0.0)
    """What a change of shape adds to its first pass, and to its second."""
    is_async: bool = False
    """Whether the host is free while a pass runs."""

    def verify_seconds(self, width: int, repeats: int = SETTLED) -> float:
        change_ms = (*self.verify_change_ms, 0)[repeats]
        return (_interpolate(self.verify_ms, width) + change_ms) / 1000

    def draft_seconds(self, width: int, repeats: int = SETTLED) -> float:
        curve = self.draft_ms or {1: 0.0}
        change_ms = (*self.draft_change_ms, 0)[repeats]
        if width > max(curve) and self.draft_prefill_ms_per_token:
            return (width * self.draft_prefill_ms_per_token + change_ms) / 1000
        return (_interpolate(curve, width) + change_ms) / 1000


def _interpolate(curve: dict[int, float], width: int) -> float:
    widths = sorted(curve)
    narrowest = widths[0]
    widest = widths[-1]
    if width <= widest:
        return float(np.interp(width, widths, [curve[listed] for listed in widths]))
    if widest > narrowest:
        slope = (curve[widest] - curve[narrowest]) / (widest - narrowest)
    else:
        slope = curve[widest] / widest
    return curve[widest] + max(slope, 0.0) * (width - widest)


def read_traces(path: Path) -> list[Trace]:
    traces = parse_json_lines(Trace, read_text(path), path)
    if not any(len(trace.output_tokens) > 1 for trace in traces):
        raise ConfigError(f"{path} holds no answer of two tokens or more.")
    return traces


def read_costs(path: Path) -> CostTable:
    return parse_json(CostTable, read_text(path), str(path))
