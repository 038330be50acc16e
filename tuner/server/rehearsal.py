"""A start that reads no weight and writes no file, for `doctor`."""

from spectune.runtime.errors import SpectuneError
from spectune.tuner.config import Config
from spectune.tuner.loading.finding import find_models
from spectune.tuner.loading.models import Models, load_to_serve
from spectune.tuner.server.assembly import assemble
from spectune.tuner.server.checks import check_settings
from spectune.tuner.server.listeners import AddressInUseError, listening


class Rehearsal:
    def __init__(self, config: Config) -> None:
        self.busy_address = ""
        """This is no fault: as a rule the daemon itself has the address."""
        self._config = config

    def run(self) -> Models | None:
        """Raises what `serve` would. It does not fetch the default pair, and then returns None."""
        config = self._config
        check_settings(config)
        try:
            with listening(config.hosts, config.port):
                pass
        except AddressInUseError as error:
            self.busy_address = str(error)
        if not (config.model or config.hf_repo or _has_default_pair(config)):
            return None
        models = load_to_serve(config, dry_run=True)
        assemble(config, models)
        return models


def _has_default_pair(config: Config) -> bool:
    offline = {"offline": True, "model_draft": None, "hf_repo_draft": None}
    try:
        find_models(config.model_copy(update=offline))
    except SpectuneError:
        return False
    return True
