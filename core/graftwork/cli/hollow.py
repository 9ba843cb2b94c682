"""What `--dry-run` learns from a model that is built without memory, weights or kernels."""

import pkgutil
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NoReturn, cast, get_args

import numpy as np
import torch

from graftwork.api import (
    AttentionContext,
    Capability,
    DraftCheckpoint,
    EngineError,
    KernelContext,
    Kernels,
    KVLayout,
    LoraContext,
    Model,
    ModelConfig,
    PageTable,
    Phase,
    Platform,
    PlatformContext,
    PlatformProvider,
    ProposerContext,
    Stage,
)
from graftwork.assembly.disaggregation import check_transferable
from graftwork.assembly.limits import fit_to_model, scheduler_config
from graftwork.assembly.providers import Assembly, DeviceContext
from graftwork.assembly.speculation import Speculation, open_draft
from graftwork.assembly.tiering import tier_entry
from graftwork.cli.flags import Reading
from graftwork.registry import Entry, Setup, catalog
from graftwork.registry.settings import AdapterOptions, MemoryOptions, ReplicaOptions
from graftwork.runner.part import Part, Unconnected, expert_layers
from graftwork.runner.sizing import choose_page_size


class _NeedsDevice(EngineError):
    """The rehearsal has gone as far as it can."""


def _needs_device(*_: Any, **__: Any) -> NoReturn:
    raise _NeedsDevice


class NoDevice(Platform):
    device = torch.device("meta")
    kv_budget = upload = download = synchronize = _needs_device

    def __init__(self, setup: Setup) -> None:
        super().__init__(PlatformContext())
        target = setup.platform.provider.target
        real = pkgutil.resolve_name(target) if isinstance(target, str) else target
        self.defaults = getattr(real, "defaults", Platform.defaults)
        self.host: Platform | None = None
        """The real platform, if to build it opens no device."""
        if not cast(PlatformProvider, setup.platform.provider).accelerator:
            self.host = setup.build(setup.platform, self.context)

    def choose_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        return self.host.choose_dtype(stored) if self.host else torch.bfloat16


class _HollowAssembly(Assembly):
    """Chooses providers as a start does, and builds few of them."""

    def __init__(self, setup: Setup, reading: Reading, part: Part | None = None) -> None:
        super().__init__(Setup({**setup.given, "cpu_offload_gb": 0}), part)
        self._reading = reading

    def kernels(self, platform: Platform, dtype: torch.dtype) -> Kernels:
        with self._reading.noting_problems():
            super().kernels(platform, dtype)
        return Kernels(KernelContext(platform=platform, dtype=dtype))

    def quantization(self, model: Entry, config: ModelConfig) -> Entry | None:
        """Stored layers are made from the list of tensors, which may take a download."""
        chosen = super().quantization(model, config)
        return None if config.quantization or config.prepared else chosen

    def _build_on_device(self, entry: Entry, context: DeviceContext) -> Any:
        """A platform's own providers may compile kernels. Others must show that they run there."""
        host, kind = cast(NoDevice, context.platform).host, entry.kind.name
        role = f"{context.phase}_attention" if isinstance(context, AttentionContext) else None
        if host and entry not in self._setup.preferred(kind, role):
            with suppress(EngineError):
                built = self._setup.build(entry, replace(context, platform=host))
                if isinstance(context, LoraContext):
                    return built
        if isinstance(context, LoraContext):
            # The portable backend stands in for any that takes the same options.
            portable = self._setup.registry.find(kind, catalog.DEFAULTS[kind][0])
            if portable and portable.provider.options is entry.provider.options:
                return self._setup.build(portable, context)
        return Kernels(context) if isinstance(context, KernelContext) else None


def check_model(setup: Setup, platform: NoDevice, config: ModelConfig, reading: Reading) -> None:
    layout = setup.get(ReplicaOptions)
    width = max(layout.tp_size // layout.num_partners, 1)
    part = Part(
        ranks=Unconnected(0, width) if width > 1 else None,
        stage=Stage(layout.pp_size - 1, layout.pp_size),
    )
    assembly = _HollowAssembly(setup, reading, part)
    with reading.noting_problems():
        assembly.sampler(platform, config.vocab_size)
    entry, _ = assembly.choose_model(config)
    if Capability.QUANTIZATION not in entry.provider.capabilities:
        assembly.kernels(platform, assembly.dtype(platform, config))
        assembly.quantization(entry, config)
        return  # It can't be built on the meta device.
    config = replace(config, stored_tensors=dict)
    with suppress(EngineError):
        model = assembly.model(platform, config)
        if layout.ep_size > 1 and layout.pp_size == 1 and not expert_layers(model.context):
            reading.problems.append(f"{config.architecture} has no experts. Leave ep_size at 1.")
        with reading.noting_problems():
            _check_kv(setup, assembly, platform, model)
        with reading.noting_problems():
            _check_attention(setup, assembly, platform, model)
        if setup.get(AdapterOptions).enabled:
            with reading.noting_problems(), suppress(EngineError):
                _check_adapters(_HollowAssembly(setup, reading), platform, config)
        _check_proposer(setup, platform, model)


def _check_kv(setup: Setup, assembly: Assembly, platform: Platform, model: Model) -> None:
    fit_to_model(scheduler_config(setup, platform), setup.get(MemoryOptions), model)
    tier_entry(setup, model, assembly.cache_entry(model))
    check_transferable(setup, model)


def _check_attention(setup: Setup, assembly: Assembly, platform: Platform, model: Model) -> None:
    dtype, pages = model.context.dtype, np.zeros((2, 1), np.int32)
    page_size = choose_page_size(setup.get(MemoryOptions), platform.defaults)
    for spec, phase in product(dict.fromkeys(model.context.attention_layers), get_args(Phase)):
        context = AttentionContext(
            platform=platform,
            phase=phase,
            spec=spec,
            dtype=dtype,
            layout=KVLayout(page_size=page_size, dtype=assembly.kv_dtype(dtype) or dtype),
            page_table=PageTable(torch.from_numpy(pages), pages),
            max_requests=1,
            max_tokens=1,
            deterministic=assembly.deterministic,
        )
        assembly.attention(context)


def _check_adapters(whole: Assembly, platform: Platform, config: ModelConfig) -> None:
    """On all the stages at once, since each holds only some of the modules."""
    if adapters := whole.adapters(platform, whole.model(platform, config), max_tokens=1):
        adapters.close()


def _check_proposer(setup: Setup, platform: Platform, model: Model) -> None:
    def load(checkpoint: DraftCheckpoint) -> NoReturn:
        open_draft(setup, checkpoint, model)
        _needs_device()

    if Speculation.if_asked(setup, model):
        context = ProposerContext(platform=platform, target=model, max_drafts=1, load=load)
        setup.build(setup.choose("proposer"), context)
