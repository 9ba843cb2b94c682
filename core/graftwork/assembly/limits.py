"""What a step may hold, from the options, the platform and the model."""

import logging
from dataclasses import replace

from graftwork.api import Capability, ConfigurationError, Model, Platform
from graftwork.registry import Setup
from graftwork.registry.settings import MemoryOptions, SchedulingOptions
from graftwork.runner.pooling import PoolingModel
from graftwork.runner.sizing import Sizes, sliding_window
from graftwork.scheduler import SchedulerConfig

logger = logging.getLogger("graftwork")


def scheduler_config(setup: Setup, platform: Platform) -> SchedulerConfig:
    options = setup.get(SchedulingOptions)
    can_mix = Capability.MIXED_BATCHES in setup.platform.provider.capabilities
    if options.enable_mixed_chunk and not can_mix:
        raise ConfigurationError(
            f"The {setup.platform} can't do enable_mixed_chunk. Leave it unset."
        )
    chunk = options.chunked_prefill_size or platform.defaults.chunked_prefill_size
    sign = -1 if options.schedule_low_priority_values_first else 1
    return SchedulerConfig(
        max_running_requests=options.max_running_requests or platform.defaults.max_running_requests,
        prompt_budget=min(chunk, options.max_prefill_tokens)
        if chunk > 0
        else options.max_prefill_tokens,
        max_prompts=1 if options.prefill_only_one_req else options.prefill_max_requests,
        max_queued_requests=options.max_queued_requests,
        chunked=chunk > 0,
        mixed=can_mix and options.enable_mixed_chunk is not False,
        conservativeness=options.schedule_conservativeness,
        priority_sign=sign if options.enable_priority_scheduling else 0,
        preemption_threshold=options.priority_scheduling_preemption_threshold,
    )


def fit_to_model(config: SchedulerConfig, options: MemoryOptions, model: Model) -> SchedulerConfig:
    config = _bound_by_states(config, options, model)
    if isinstance(model, PoolingModel) and model.info.bidirectional:
        return replace(config, chunked=False)
    return config


def step_sizes(
    config: SchedulerConfig, options: MemoryOptions, model: Model, page_size: int, moves_kv: bool
) -> Sizes:
    length, specs = model.context.context_length, model.context.attention_layers
    window = sliding_window(options, specs, length, config.chunked, moves_kv)
    [negated] = model.context.least([-(window or 0)])  # A stage may have no such layer itself.
    return Sizes(
        page_size,
        length,
        config.max_running_requests,
        config.prompt_budget if config.chunked else max(config.prompt_budget, length),
        -negated or None,
    )


def _bound_by_states(
    config: SchedulerConfig, options: MemoryOptions, model: Model
) -> SchedulerConfig:
    limit = options.max_mamba_cache_size
    if model.recurrent and limit:
        return replace(config, max_running_requests=min(config.max_running_requests, limit))
    if not model.recurrent and (limit or options.mamba_full_memory_ratio):
        name = "max_mamba_cache_size" if limit else "mamba_full_memory_ratio"
        logger.warning("%s has no effect, as no layer is recurrent.", name)
    return config
