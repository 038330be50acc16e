"""What `GET /status` says. The page and `spectune status` both show it."""

from typing import Literal

from pydantic import BaseModel

from spectune.tuner.config.coverage import Coverage
from spectune.tuner.config.kernel_set import KernelSet
from spectune.tuner.policy.scoring.regime_stats import Regime

EventKind = Literal[
    "quarantine", "recovery", "probe", "leader", "reset", "forget", "freeze", "unfreeze"
]
"""`reset` is a change of task that the tuner noticed; `forget` is an operator's reset."""


class ModelStatus(BaseModel):
    name: str
    device: str


class Prefill(BaseModel):
    """A prompt that is partly prefilled, as of its last chunk."""

    prompt_tokens: int
    cached_tokens: int
    prefilled_tokens: int
    seconds: float
    """How long its request had been running by then."""

    @property
    def ready_tokens(self) -> int:
        return self.cached_tokens + self.prefilled_tokens


class Load(BaseModel):
    running: int
    waiting: int
    slots: int
    step_seconds: float = 0.0
    """How long the present step has run. 0 while there is no work."""
    prefills: list[Prefill] = []


class Speed(BaseModel):
    """The speed while generating under the tuner. Queueing and prefill are left out."""

    speedup: float
    tokens_per_second: float


class ArmStatus(BaseModel):
    name: str
    n_max: int | None
    p_min: float | None
    """Both are None for the adaptive arm, and 0 for off."""
    drafter: str | None = None
    """For an arm of a grid, the drafter whose model it runs."""
    speedup: float | None
    """The speedup on recent text. None until the arm is scored, which it can be without playing."""
    pulls: int
    is_quarantined: bool


class BanditStatus(BaseModel):
    leader: str
    arms: list[ArmStatus]


class RegimeStatus(BanditStatus):
    """`leader` and the arms' scores are for one request alone. The counts cover every load."""

    steps: int
    tokens: int
    speed: Speed | None
    quarantines: int
    recoveries: int
    resets: int
    loads: dict[int, BanditStatus] = {}
    """The bandit of each larger batch that has run: up to 2 requests, up to 4, 8 and so on."""


class CostStatus(BaseModel):
    """The learned curves, in multiples of one target pass over one token."""

    pass_seconds: float
    verify: list[float]
    """`verify[n]` checks a draft of n tokens."""
    draft: list[float] | None
    """`draft[n]` processes n + 1 tokens. None until the first drafter's model has been timed."""
    drafters: dict[str, list[float]] = {}
    """The same curve for each drafter that has been timed."""


class PositionStatus(BaseModel):
    reached: int
    """Drafts that had a token here, with every one before it accepted."""
    accepted: int


class DrafterStatus(BaseModel):
    name: str
    drafted_tokens: int
    accepted_tokens: int
    seconds: float
    gain_share: float | None = None
    """Its share of the target's passes that all drafters saved. None until one is saved."""
    saved_seconds: float = 0.0
    """The time of those passes, less its own and that of verifying its tokens."""


class HeadStatus(BaseModel):
    """Describes a learned head."""

    taught_tokens: int
    acceptance: list[float]
    """The acceptance on held-out text at each draft position, once those before were accepted."""


class HeadAdvice(BaseModel):
    """Advises training a head."""

    gain: float
    """An estimate of the speed on prose with a head, over that without."""
    command: str
    needs_state_dir: bool
    """Whether `command` has a placeholder for the state's folder, which only the log names."""


class Restored(BaseModel):
    """How much had been served when the saved state was written."""

    steps: int
    tokens: int


class Event(BaseModel):
    number: int
    """Rises by one from 1, so a reader can tell what is new and what it has missed."""
    unix_seconds: float
    kind: EventKind
    regime: Regime | None
    load: int | None = None
    arms: list[str]


class Status(BaseModel):
    """Pulls, positions and drafters are counted since the start or an operator's reset."""

    target: ModelStatus
    draft: ModelStatus | None
    kernels: KernelSet = KernelSet()
    """The kernels that the target runs on."""
    coverage: Coverage | None = None
    """The target's. Only an older daemon has none."""
    head: HeadStatus | None = None
    head_advice: HeadAdvice | None = None
    is_frozen: bool
    uptime_seconds: float
    started_unix_seconds: float = 0.0
    """Tells this daemon from an earlier one at the same address."""
    restored: Restored | None = None
    """None after a cold start or an operator's reset."""
    load: Load
    speed: Speed | None
    """The speed over the long run, across restarts. None until a step is served."""
    recent_speed: Speed | None
    """The speed over the last few hundred steps."""
    regimes: dict[Regime, RegimeStatus]
    costs: CostStatus | None
    """None until the target has been timed."""
    positions: list[PositionStatus]
    """The counts from a draft's first position, for as far as any has reached."""
    drafters: list[DrafterStatus]
    events: list[Event]
    """The latest events, oldest first."""
