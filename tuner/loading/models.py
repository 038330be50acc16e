"""Loads the target and its drafters, and puts an engine together from them."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.heads.autoregressive import AutoregressiveHead
from spectune.runtime.backends.llama.heads.block import BlockHead
from spectune.runtime.backends.llama.heads.kinds import Kind, check_fit
from spectune.runtime.backends.llama.model.tensors import check_gguf, parts_of
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.drafters.learned.head import LearnedHead
from spectune.runtime.engine.engine import Engine
from spectune.runtime.errors import ConfigError
from spectune.runtime.kvcache.disk import Disk
from spectune.tuner.config import Config, ModelConfig
from spectune.tuner.config.coverage import Coverage
from spectune.tuner.loading import fit
from spectune.tuner.loading.abort_handler import exit_on_losing
from spectune.tuner.loading.calibration import read_calibration
from spectune.tuner.loading.contexts import open_draft, open_head, open_own_head, open_target
from spectune.tuner.loading.coverage import coverage_of
from spectune.tuner.loading.draft_copy import load_draft
from spectune.tuner.loading.drafters import Parts, make_drafters, open_datastore
from spectune.tuner.loading.finding import find_models, find_projector
from spectune.tuner.loading.kernel_set import fits_in_memory
from spectune.tuner.loading.learned import open_learned_head
from spectune.tuner.loading.placement import summarise
from spectune.tuner.loading.projector import open_projector
from spectune.tuner.loading.remainder import kernels_for_remainder
from spectune.tuner.loading.setup import (
    ModelSetup,
    Setup,
    check_kinds,
    chosen_kernels,
    default_kernels,
    draft_setup,
    find_learned_head,
    target_setup,
)

if TYPE_CHECKING:
    from spectune.runtime.backends.llama.vision.projector import Projector

NO_GPU = "llama.cpp sees no GPU, so -ngl, -ts and -sm have no effect"


_log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Models:
    setup: Setup
    target: LlamaContext
    coverage: Coverage
    """The target's."""
    draft: LlamaContext | None
    head: AutoregressiveHead | BlockHead | None = None
    learned: LearnedHead | None = None
    projector: "Projector | None" = None

    @property
    def by_role(self) -> dict[str, LlamaContext]:
        contexts = {"target": self.target}
        if self.draft:
            contexts["draft"] = self.draft
        return contexts

    @property
    def paths(self) -> dict[str, Path]:
        """Returns the file of each role that has one."""
        paths = {"target": self.setup.target.path}
        if self.setup.draft and (self.draft or self.head):
            paths["draft"] = self.setup.draft.path
        if self.projector:
            paths["projector"] = self.projector.path
        return paths

    def mapped_files(self, config: Config) -> list[Path]:
        """Returns the files that are read while the daemon serves."""
        loaded = [model.weights for model in (self.target, self.draft, self.head) if model]
        paths = [weights.copy or weights.path for weights in loaded if weights.is_mapped]
        if self.learned:  # A learned head reads rows from the target's file.
            paths.append(self.target.weights.path)
        files = [part for path in dict.fromkeys(paths) for part in parts_of(path)]
        if config.datastore:
            files.append(config.datastore)
        return files

    def engine(self, config: Config, disk: Disk | None = None) -> Engine:
        target = self.target
        vocabulary = target.weights.vocabulary
        if store := open_datastore(config):
            store.check_vocabulary(vocabulary)
        ram_bytes = math.inf if config.cache_ram < 0 else config.cache_ram * 2**20
        if config.pinned_lookahead and not target.branches:
            raise ConfigError(
                f"--lookahead needs trees, which {target.weights.path.name} cannot verify."
            )
        parts = Parts(
            config,
            draft=self.draft,
            head=self.head,
            learned=self.learned,
            store=store,
            is_on_gpu=target.weights.is_on_gpu,
        )
        drafters = make_drafters(parts) if target.can_roll_back else []
        return Engine(
            target,
            vocabulary,
            drafters,
            clock=parts.clock,
            ram_bytes=ram_bytes,
            disk=disk,
            spare_slots=self.setup.target.spare_slots,
        )


def settle(config: ModelConfig) -> Setup:
    """Finds the models, and decides how each will run."""
    target_path, draft_path = find_models(config)
    if config.rpc:
        exit_on_losing(config.rpc)
    if config.numa:
        library.use_numa(config.numa)

    target = target_setup(config, target_path, has_draft=draft_path is not None)
    target = _settle_kernels(config, target, for_draft=False)
    draft = None
    if draft_path:
        draft = _settle_kernels(config, draft_setup(config, draft_path), for_draft=True)
    setup = Setup(target=target, draft=draft)
    check_kinds(config, setup)
    return setup.model_copy(update={"learned_head": find_learned_head(config, setup)})


def _settle_kernels(config: ModelConfig, setup: ModelSetup, *, for_draft: bool) -> ModelSetup:
    """Chooses the kernels: the user's settings come first, then calibration, then the defaults."""
    kernels = read_calibration(config.state_dir, setup) or setup.kernels
    if config.expects_concurrency and kernels.flash_attn == "off" and not for_draft:
        # Without it, each request's attention runs over the others' tokens too.
        kernels = kernels.model_copy(update={"flash_attn": "on"})
    if not setup.kernel_set.instructions and not fits_in_memory(setup.path, setup.placement):
        # Repacked weights are held in RAM, and the others are paged from the file.
        kernels = kernels.model_copy(update={"repack": False})
    return setup.with_kernels(dict(kernels) | chosen_kernels(config, for_draft=for_draft))


def arrange(config: ModelConfig) -> Setup:
    return _arranged(config, settle(config))


def _arranged(config: ModelConfig, settled: Setup) -> Setup:
    """Fits the models to the devices, and chooses kernels for what is left over."""
    setup = fit.fitted(config, settled)
    target = _settle_remainder(config, setup.target, for_draft=False)
    draft = setup.draft and _settle_remainder(config, setup.draft, for_draft=True)
    return setup.model_copy(update={"target": target, "draft": draft})


def _settle_remainder(config: ModelConfig, setup: ModelSetup, *, for_draft: bool) -> ModelSetup:
    """Flash attention stays as it was fitted. The rest must come from the new set's calibration."""
    kernel_set = kernels_for_remainder(config, setup, for_draft=for_draft)
    changed = setup.model_copy(update={"kernel_set": kernel_set})
    if kernel_set.name == setup.kernel_set.name:
        return changed
    kernels = read_calibration(config.state_dir, changed)
    kernels = kernels or default_kernels(setup.placement, kernel_set)
    changes = {"threads": kernels.threads, "repack": True}
    return changed.with_kernels(changes | chosen_kernels(config, for_draft=for_draft))


def load_to_serve(config: Config, *, dry_run: bool = False) -> Models:
    """Loads the projector too. A dry run makes every context, and reads no weight of the models."""
    if config.mmproj:  # Before any long download.
        check_gguf(config.mmproj)
    setup = _with_spare_slot(settle(config))
    path = find_projector(config, setup.target.path)
    if path and config.mmproj_offload:
        setup = setup.model_copy(update={"offloaded_projector_bytes": path.stat().st_size})
    models = _load(config, _arranged(config, setup), dry_run=dry_run)
    if not path:
        return models
    return replace(models, projector=open_projector(config, path, models.target))


def _with_spare_slot(setup: Setup) -> Setup:
    target, *drafts = [model.model_copy(update={"spare_slots": 1}) for model in setup.models]
    return setup.model_copy(update={"target": target, "draft": drafts[0] if drafts else None})


def load(config: ModelConfig) -> Models:
    return _load(config, arrange(config), dry_run=False)


def _load(config: ModelConfig, setup: Setup, *, dry_run: bool) -> Models:
    weights = setup.target.load(dry_run=dry_run)
    draft_weights = None
    if setup.draft and dry_run:
        draft_weights = setup.draft.load(dry_run=True)
    elif setup.draft:
        draft_weights = load_draft(setup.draft, config.cache_dir)
    if draft_weights and setup.draft:
        check_pair(weights, draft_weights, setup.draft.head_kind)

    target = open_target(config, setup.target, weights)
    coverage = coverage_of(weights, setup.target.kernels.flash_attn)
    same_text = "yes" if coverage.is_same_text else f"no ({coverage.reason})"
    _announce(
        "target loaded", target, setup.target, coverage=coverage.percentage, same_text=same_text
    )
    if not target.can_roll_back:
        _log.warning("serving target-only: this model cannot take back a rejected draft")
        return Models(setup, target, coverage, draft=None)

    draft = None
    head: AutoregressiveHead | BlockHead | None = None
    if draft_weights and setup.draft:
        if kind := setup.draft.head_kind:
            head = open_head(kind, draft_weights, target, threads=setup.draft.kernels.threads)
            _log.info(
                "head loaded", kind=kind, path=str(draft_weights.path), device=draft_weights.device
            )
        else:
            draft = _open_draft_model(config, setup.draft, weights=draft_weights, target=target)
    if not head:
        head = open_own_head(target)
        if head:
            _log.info("drafting with the target's MTP head", device=weights.layer_devices[-2])

    learned = open_learned_head(setup.learned_head, target, is_named=bool(config.head))
    if not learned:
        setup = setup.model_copy(update={"learned_head": None})
    return Models(
        setup=setup, target=target, coverage=coverage, draft=draft, head=head, learned=learned
    )


def _open_draft_model(
    config: ModelConfig, setup: ModelSetup, *, weights: Weights, target: LlamaContext
) -> LlamaContext | None:
    draft = open_draft(config, setup, weights, target)
    coverage = coverage_of(weights, setup.kernels.flash_attn)
    _announce("draft model loaded", draft, setup, coverage=coverage.percentage)
    if not draft.can_roll_back:
        _log.warning("not using the draft model: it cannot take back a rejected draft")
        return None
    return draft


def check_pair(target: Weights, draft: Weights, kind: Kind | None = None) -> None:
    if kind:
        check_fit(kind, draft, target)
    elif reason := target.vocabulary.first_difference(draft.vocabulary):
        raise ConfigError(
            f"{draft.path} cannot draft for {target.path}: {reason}. "
            "Use a draft model from the target's own family."
        )


def _announce(event: str, context: LlamaContext, setup: ModelSetup, **facts: str) -> None:
    weights = context.weights
    _log.info(
        event,
        path=str(weights.path),
        device=weights.device,
        layers=summarise(weights),
        context=context.size,
        kernels=str(setup.kernel_set),
        **facts,
        **setup.kernels.model_dump(),
    )
    if setup.placement.lacks_gpu:
        _log.warning(NO_GPU, path=str(weights.path))
    has_rope_scaling = setup.context_params.keys() & {"rope_freq_scale", "rope_freq_base"}
    if context.size > weights.trained_context > 0 and not has_rope_scaling:
        _log.warning(
            "the context is longer than the model was trained on, and text gets worse past that",
            path=str(weights.path),
            context=context.size,
            trained=weights.trained_context,
        )
