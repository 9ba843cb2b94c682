"""Builds the cache tier, and carries orders and reports between its halves."""

import json
import time
from collections.abc import Sequence
from typing import cast

from torch import Tensor

from graftwork.api import (
    CacheTier,
    ConfigurationError,
    Model,
    PageStorage,
    StorageContext,
    TierContext,
)
from graftwork.registry import Entry, Setup
from graftwork.registry.settings import DeterminismOptions, ProviderOptions
from graftwork.runner.control import Control, Pending
from graftwork.runner.part import Part
from graftwork.runner.runner import Runner
from graftwork.runner.speculation.drafter import Drafter
from graftwork.runner.stages import Stages
from graftwork.scheduler import Scheduler
from graftwork.scheduler.plan import StepPlan, StepResult
from graftwork.scheduler.tiered import Prefetch, TieredPool
from graftwork.transport.commands import ClearStorage

_DRAIN_SECONDS = 2.0


def tier_entry(setup: Setup, model: Model, cache: Entry) -> Entry | None:
    """The tier that was asked for, unless some of a prefix's state would be out of its reach."""
    if not (entry := setup.named("tier")):
        return None
    refusals = {
        "a model with recurrent layers, whose prefixes are never reused": model.recurrent,
        "a model that keeps no KV": not model.context.attention_layers,
        f"{cache.provider.selected_by} or cache_backend=none": cache.name == "none",
    }
    for what, applies in refusals.items():
        if applies:
            raise ConfigurationError(f"{entry.provider.selected_by} can't be used with {what}.")
    return entry


def build_tier(setup: Setup, entry: Entry, runner: Runner, page_size: int, part: Part) -> CacheTier:
    """Once the pools are allocated."""

    def build_storage(name: str, context: StorageContext) -> PageStorage:
        return cast(PageStorage, setup.build(setup.lookup("storage", name), context))

    pools: list[Tensor] = []
    for kv in runner.attention.kv:
        is_latent = kv.values.data_ptr() == kv.keys.data_ptr()
        pools += [kv.keys] if is_latent else [kv.keys, kv.values]
    weights = runner.model.context.weights
    # A drafter computes its KV again, but a head can't the features that it starts from.
    if (drafter := runner.drafter) and drafter.head:
        pools.append(drafter.features_by_page)
        weights = weights | {f"head:{n}": w for n, w in drafter.head.context.weights.items()}
    context = TierContext(
        platform=runner.platform,
        page_size=page_size,
        pools=pools,
        weights=weights,
        settings=_settings(setup, runner.model, pools),
        build_storage=build_storage,
        num_ranks=part.num_ranks,
        gather=part.gather,
    )
    return cast(CacheTier, setup.build(entry, context))


def _settings(setup: Setup, model: Model, pools: Sequence[Tensor]) -> str:
    context = model.context
    settings = {
        "config": dict(context.config.values),
        "context_length": context.context_length,  # Some rotary scalings follow it.
        "dtype": context.dtype,
        "quantization": setup.get(ProviderOptions).quantization,
        "pools": [(pool.dtype, *pool.shape[1:]) for pool in pools],
        "deterministic": setup.get(DeterminismOptions).enable_deterministic_inference,
    }
    return json.dumps(settings, default=str)


class Tiering:
    """Wraps two stages. Make it before the scheduler serves adapters."""

    def __init__(
        self,
        tier: CacheTier,
        scheduler: Scheduler,
        stages: Stages,
        control: Control,
        drafter: Drafter | None,
    ) -> None:
        self._tier = tier  # Its halves' failures bear its name only while it lives.
        self._index, self._mover = tier.index, tier.mover
        self._scheduler = scheduler
        self._pool = cast(TieredPool, scheduler.pool)
        if drafter:
            self._pool.on_load = drafter.forget
        self._plan_step, stages.plan = stages.plan, self._plan
        self._commit_step, stages.commit = stages.commit, self._commit
        scheduler.prerequisites.append(Prefetch(self._pool, scheduler.adapter_digests))
        control.handlers[ClearStorage] = lambda _: Pending(self._index.clear_storage())
        control.chores.append(lambda: self._index.is_busy)

    def drain(self) -> None:
        """Give the last pages a moment to reach storage."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._index.is_busy and time.monotonic() < deadline:
            self._exchange()
            time.sleep(0.001)

    def _plan(self) -> StepPlan | None:
        plan = self._plan_step()
        if self._index.is_busy:
            self._exchange()
        return plan

    def _commit(self, result: StepResult) -> None:
        finished, *later = self._scheduler.prompts_in_flight
        for request in finished:
            if not any(request in reading for reading in later):
                self._pool.tell_committed(request)
        self._commit_step(result)

    def _exchange(self) -> None:
        self._index.absorb(self._mover.run(self._index.take_orders()))
