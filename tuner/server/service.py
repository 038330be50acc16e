"""Everything that exists once the models are loaded."""

import math
import threading
from contextlib import suppress

import structlog

from spectune.runtime.backends.llama import library
from spectune.runtime.errors import SpectuneError
from spectune.tuner.config import Config
from spectune.tuner.conversations.folder import Folder
from spectune.tuner.conversations.identity import identity_of
from spectune.tuner.conversations.store import ConversationStore
from spectune.tuner.loading.fingerprint import fingerprint
from spectune.tuner.loading.mapped import MappedFiles
from spectune.tuner.loading.model_file import ModelFile
from spectune.tuner.loading.models import Models
from spectune.tuner.policy.export.report import Report, make_report
from spectune.tuner.server.assembly import assemble
from spectune.tuner.server.loop import Loop
from spectune.tuner.server.stock_costs import stock_costs
from spectune.tuner.state.file import StateFile
from spectune.tuner.state.snapshot import restore, snapshot
from spectune.tuner.telemetry.journal import HeadAdviceLog
from spectune.tuner.telemetry.metrics import Metrics

_log = structlog.get_logger()


class Service:
    def __init__(self, config: Config, models: Models, metrics: Metrics) -> None:
        self.models = models
        self.conversations = _open_conversations(config, models)
        self.composer, engine, self.tuner = assemble(config, models, self.conversations)
        engine.vocabulary.is_end(0)  # It lists them on first use, which would hold up an answer.
        self.files = {role: ModelFile.of(path) for role, path in models.paths.items()}
        metrics.name_files(self.files)
        self._metrics = metrics
        self._report_fields = {
            "target_fingerprint": fingerprint(self.models.setup.target.path),
            "settings": config.speed_settings(),
        }
        self._file = StateFile(config.state_dir, self.models.setup.key())
        self._saved_state = self._file.load()
        if self._saved_state:
            restore(self.tuner, self._saved_state)
            _log.info("learning restored", path=str(self._file.path), steps=self.tuner.steps)
        self._saved_revision = self.tuner.revision
        self._saving = threading.Lock()
        self.devices = {
            role: context.weights.device for role, context in self.models.by_role.items()
        }
        metrics.name_devices(self.devices)
        metrics.watch_tiles(lambda: models.projector.encoded_tiles if models.projector else 0)
        setup = self.models.setup
        setups_by_role = zip(self.devices, setup.models, strict=False)
        metrics.name_kernels({role: model.kernel_set for role, model in setups_by_role})
        self._stock = None
        if setup.target.kernel_set.instructions and not setup.target.placement.is_offloaded:
            self._stock = stock_costs(models, config.cache_dir)
        self.loop = Loop(engine, self.tuner, metrics, config.summary_steps)
        self.loop.survey_if_untimed()
        self.loop.on_tuner_fault = self._start_afresh
        # First, so that nothing that was made from a changed file is sent.
        self.loop.observers.insert(0, MappedFiles(self.models.mapped_files(config)))
        self.loop.observers.append(HeadAdviceLog(self.tuner, config, setup.target.path))
        library.release_freed_memory()

    def report(self) -> Report:
        target = self.models.setup.target
        draft = self.models.setup.draft
        with self.tuner.lock:
            draft_path = draft.path if draft else None
            report = make_report(self.tuner, target.path, draft_model=draft_path, stock=self._stock)
        return report.model_copy(update=self._report_fields)

    def freeze(self, is_frozen: bool) -> None:
        """Freezes or unfreezes the tuner, in a way that outlasts a restart.

        This, `reset` and `save` write to disk, so call them off the event loop.
        """
        with self.tuner.lock:
            self.tuner.freeze(is_frozen)
            self.tuner.revision += 1
        if reason := self.save():
            raise SpectuneError(
                f"The tuner is {'frozen' if is_frozen else 'unfrozen'}, but that was not saved "
                f"({reason}). It lasts only until a restart."
            )

    def reset(self) -> None:
        """Forgets all that was learned, on disk too."""
        self._forget()
        if reason := self.save():
            raise SpectuneError(
                f"The tuner was reset, but that was not saved ({reason}). "
                f"A restart brings back what is in {self._file.path}."
            )

    def save(self) -> str | None:
        """Saves any new state. A failure is counted, logged and returned, and serving goes on."""
        try:
            with self._saving:
                with self.tuner.lock:
                    revision = self.tuner.revision
                    if revision == self._saved_revision:
                        return None
                    state = snapshot(self.tuner, self.report(), self._saved_state)
                self._file.save(state)
                self._saved_revision = revision
        except (OSError, ValueError) as error:
            self._metrics.save_failures.inc()
            _log.error("could not save the state", path=str(self._file.path), reason=str(error))
            return str(error)
        return None

    def save_conversations(self) -> None:
        """Writes every cached conversation to --slot-save-path. The loop must have stopped."""
        if self.conversations:
            try:
                self.loop.engine.cache.close()
            finally:
                self.conversations.close()

    def _start_afresh(self, reason: str) -> None:
        """Resets the tuner after a fault in it. Its saved state may be the cause."""
        if self._saved_state:
            with suppress(OSError):
                self._file.set_aside(reason)
        self._forget()

    def _forget(self) -> None:
        with self.tuner.lock:
            self.tuner.reset()
            self._saved_state = None


def _open_conversations(config: Config, models: Models) -> ConversationStore | None:
    if not config.slot_save_path:
        return None
    limit_bytes = math.inf if config.cache_disk < 0 else config.cache_disk * 2**20
    return ConversationStore(Folder(config.slot_save_path, limit_bytes), identity_of(models.setup))
