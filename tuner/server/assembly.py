"""What is made of the loaded models, and can still refuse a start. `doctor` runs it too."""

from typing import NamedTuple

from spectune.runtime.engine.engine import Engine
from spectune.runtime.kvcache.disk import Disk
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import Config
from spectune.tuner.loading.models import Models
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.experts import experts_of


class Assembly(NamedTuple):
    composer: Composer
    engine: Engine
    tuner: Tuner


def assemble(config: Config, models: Models, disk: Disk | None = None) -> Assembly:
    """This checks the template and the drafters against the models."""
    composer = Composer(config, models.target.weights, models.projector, models.target.size)
    engine = models.engine(config, disk)
    tuner = Tuner(config, engine.traits, experts_of(models.target.weights))
    return Assembly(composer, engine, tuner)
