"""What `--dry-run` learns from a model that is built without memory, weights or kernels."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch

from graftwork.api import (
    Capability,
    DraftCheckpoint,
    EngineError,
    KernelContext,
    Kernels,
    Model,
    ModelConfig,
    Platform,
    PlatformContext,
    ProposerContext,
    Stage,
)
from graftwork.assembly.disaggregation import check_transferable
from graftwork.assembly.limits import fit_to_model, scheduler_config
from graftwork.assembly.providers import Assembly
from graftwork.assembly.speculation import Speculation, open_draft
from graftwork.assembly.tiering import tier_entry
from graftwork.cli.flags import Reading
from graftwork.registry import Entry, Setup
from graftwork.registry.settings import MemoryOptions, ReplicaOptions
from graftwork.runner.part import Part, Unconnected, expert_layers


class _NeedsDevice(EngineError):
    """The rehearsal has gone as far as it can."""


def _needs_device(*_: Any, **__: Any) -> NoReturn:
    raise _NeedsDevice


class _NoDevice(Platform):
    device = torch.device("meta")
    kv_budget = upload = download = synchronize = _needs_device

    def choose_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        return torch.bfloat16


class _HollowAssembly(Assembly):
    def kernels(self, platform: Platform, dtype: torch.dtype) -> Kernels:
        return Kernels(KernelContext(platform=platform, dtype=dtype))

    def quantization(self, model: Entry, config: ModelConfig) -> Entry | None:
        """Stored layers are made from the list of tensors, which may take a download."""
        chosen = super().quantization(model, config)
        return None if config.quantization or config.prepared else chosen


def check_model(setup: Setup, config: ModelConfig, reading: Reading) -> None:
    layout, platform = setup.get(ReplicaOptions), _NoDevice(PlatformContext())
    width = max(layout.tp_size // layout.num_partners, 1)
    part = Part(
        ranks=Unconnected(0, width) if width > 1 else None,
        stage=Stage(layout.pp_size - 1, layout.pp_size),
    )
    assembly = _HollowAssembly(Setup({**setup.given, "cpu_offload_gb": 0}), part)
    entry, _ = assembly.choose_model(config)
    if Capability.QUANTIZATION not in entry.provider.capabilities:
        assembly.quantization(entry, config)
        return  # It can't be built on the meta device.
    with suppress(EngineError):
        model = assembly.model(platform, replace(config, stored_tensors=dict))
        if layout.ep_size > 1 and layout.pp_size == 1 and not expert_layers(model.context):
            reading.problems.append(f"{config.architecture} has no experts. Leave ep_size at 1.")
        with reading.noting_problems():
            _check_kv(setup, assembly, platform, model)
        _check_proposer(setup, platform, model)


def _check_kv(setup: Setup, assembly: Assembly, platform: Platform, model: Model) -> None:
    fit_to_model(scheduler_config(setup, platform), setup.get(MemoryOptions), model)
    tier_entry(setup, model, assembly.cache_entry(model))
    check_transferable(setup, model)


def _check_proposer(setup: Setup, platform: Platform, model: Model) -> None:
    def load(checkpoint: DraftCheckpoint) -> NoReturn:
        open_draft(setup, checkpoint, model)
        _needs_device()

    if Speculation.if_asked(setup, model):
        context = ProposerContext(platform=platform, target=model, max_drafts=1, load=load)
        setup.build(setup.choose("proposer"), context)
