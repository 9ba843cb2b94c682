"""The half of a step loop that every rank has: model, runner, pools and recordings."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from operator import mul

from graftwork.api import Platform
from graftwork.assembly.disaggregation import check_transferable
from graftwork.assembly.limits import fit_to_model, scheduler_config, step_sizes
from graftwork.assembly.providers import Assembly
from graftwork.assembly.speculation import Speculation
from graftwork.assembly.tiering import build_tier, tier_entry
from graftwork.assembly.wiring import build_router, build_runner
from graftwork.registry import Setup
from graftwork.registry.settings import (
    DisaggregationOptions,
    MemoryOptions,
    ProcessOptions,
    SchedulingOptions,
)
from graftwork.runner.adapters import AdapterStage
from graftwork.runner.grammars.library import GrammarLibrary
from graftwork.runner.parcels import Parcels
from graftwork.runner.recurrence import RecurrentStates
from graftwork.runner.runner import Runner
from graftwork.runner.sizing import MAIN, choose_page_size, pool_pages, recurrent_rows
from graftwork.runner.speculation.taps import Taps
from graftwork.runner.speculation.verifier import Verifier
from graftwork.runner.warmup import Warmup
from graftwork.runner.weights import load_weights

logger = logging.getLogger("graftwork")


_GIB = 2**30


class DeviceHalf:
    """Ready to run plans once built. Whatever must be closed is left with `cleanup`."""

    def __init__(
        self, setup: Setup, assembly: Assembly, platform: Platform, cleanup: ExitStack
    ) -> None:
        self._setup = setup
        self._memory = setup.get(MemoryOptions)
        self.platform = platform
        show_progress = bool(setup.get(ProcessOptions).show_progress)
        self.scheduling = scheduler_config(setup, platform)
        # Here and below, a choice that the scheduler would refuse is tried before weights are read.
        assembly.policy_entry(bool(self.scheduling.priority_sign))
        page_size = choose_page_size(self._memory, platform.defaults)
        loader = assembly.loader()
        self.model = model = assembly.model(platform, loader.config())
        part = assembly.part
        part.check_experts(setup, model.context)
        part.check_states(model.context)
        self.speculation = Speculation.if_asked(setup, model)
        self.cache = assembly.cache_entry(model)
        self.scheduling = fit_to_model(self.scheduling, self._memory, model)
        role = setup.get(DisaggregationOptions).role
        moves_kv = bool(role or setup.named("tier"))
        sizes = step_sizes(self.scheduling, self._memory, model, page_size, moves_kv)
        self.sizes = sizes = self.speculation.widen(sizes) if self.speculation else sizes
        self.grammars = cleanup.enter_context(closing(GrammarLibrary(setup)))
        self.runner = runner = build_runner(assembly, platform, model, sizes, self.grammars)
        router = partial(build_router, assembly, platform, runner.tables, runner.replayer)
        self.steps: Runner | Verifier = runner
        if self.speculation and part.leads:  # The leader drafts for all.
            self.steps = self.speculation.verifier(runner, sizes, router)
        tapped = head.tapped_layers if (head := runner.drafter and runner.drafter.head) else ()
        runner.taps = Taps.if_needed(part, model, tapped, sizes.max_tokens)
        tier = tier_entry(setup, model, self.cache)
        check_transferable(setup, model)
        load_weights(model, loader, show_progress)
        platform.settle_weights(model.context.weights.values())
        if adapters := assembly.adapters(platform, model, sizes.max_tokens):
            cleanup.callback(adapters.close)
            runner.adapters = AdapterStage(adapters, sizes.max_requests)
        length = model.context.context_length
        self.warmup = Warmup(runner, sizes.max_requests, sizes.max_prompt_tokens, length)
        self._allocate_pools()
        self.warmup.record(show_progress)
        self.tier = build_tier(setup, tier, runner, page_size, part) if tier else None
        if self.tier:
            cleanup.callback(self.tier.mover.close)
        self.parcels = Parcels(runner) if role else None

    @property
    def pool_tokens(self) -> int:
        return self.num_pages[MAIN] * self.sizes.page_size

    def memory_usage(self) -> dict[str, float]:
        """In GiB, but for `token_capacity`."""
        usage = {
            "weight": sum(weight.nbytes for weight in self.model.context.weights.values()) / _GIB,
            "kvcache": sum(map(mul, self.num_pages, self._page_bytes)) / _GIB,
            "token_capacity": self.pool_tokens,
        }
        if self._state_bytes:
            usage["recurrent_state"] = self._state_bytes / _GIB
        if adapters := self.runner.adapters:
            usage["adapters"] = sum(buffer.nbytes for buffer in adapters.backend.buffers) / _GIB
        return usage

    def _allocate_pools(self) -> None:
        runner = self.runner
        self._page_bytes = page_bytes = runner.attention.page_bytes
        page_bytes[MAIN] += runner.drafter.page_bytes if runner.drafter else 0
        budget = self.platform.kv_budget(self.warmup.rehearse)
        self._state_bytes = self._allocate_states(runner.states, budget) if runner.states else 0
        budget -= self._state_bytes
        # One scheduler hands out the pages of all the ranks.
        own = pool_pages(self._memory, self.sizes, budget, page_bytes)
        self.num_pages = self.model.context.least(own)
        runner.attention.allocate(self.num_pages)
        if runner.drafter:
            runner.drafter.allocate(self.num_pages[MAIN])

    def _allocate_states(self, states: RecurrentStates, budget: int) -> int:
        """Returns the bytes taken. No more requests can run than there is state for."""
        asked = bool(self._setup.get(SchedulingOptions).max_running_requests)
        most = self.sizes.max_requests
        own = recurrent_rows(self._memory, most, asked, budget, states.slot_bytes)
        [rows] = self.model.context.least([own])
        states.allocate(rows)
        self.warmup.max_requests = rows
        self.sizes = replace(self.sizes, max_requests=rows)
        self.scheduling = replace(self.scheduling, max_running_requests=rows)
        taken = (rows + 1) * states.slot_bytes
        logger.info("Recurrent state for %d requests takes %.2f GiB.", rows, taken / _GIB)
        return taken
