"""How the daemon listens, saves and logs."""

from typing import Annotated, Literal

from pydantic import Field

from spectune.tuner.config.fields import Positive, Section, Weight

DEFAULT_PORT = 9931


class ServerConfig(Section):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = DEFAULT_PORT
    """The port to listen on; 0 takes a free one, which the log names."""
    drain_seconds: Annotated[float, Field(ge=0)] = 20.0
    """How long running requests may take to finish after SIGTERM."""
    save_seconds: Annotated[float, Field(gt=0)] = 30.0
    """How often new learning is saved."""
    request_speed_weight: Weight = 0.3
    """The weight of one request in the moving average of request speed."""
    summary_steps: Positive = 50
    """Steps between summaries in the log."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""
    log_format: Literal["auto", "console", "json"] = "auto"
    """With auto, readable on a terminal and JSON elsewhere."""
