"""Brings the step loop up, and reports how it ends."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from operator import mul

import torch

from graftwork.api import (
    AttentionContext,
    Capability,
    ConfigurationError,
    KVLayout,
    LogitProcessorContext,
    Model,
    Platform,
    PlatformContext,
)
from graftwork.registry import Setup
from graftwork.registry.settings import (
    MemoryOptions,
    ProcessOptions,
    RolloutOptions,
    SchedulingOptions,
)
from graftwork.runner.adapters import AdapterStage
from graftwork.runner.assembly import Assembly
from graftwork.runner.attention import AttentionRouter
from graftwork.runner.control import Control
from graftwork.runner.directories import writable_directory
from graftwork.runner.grammars.library import GrammarLibrary
from graftwork.runner.grammars.masks import Masks
from graftwork.runner.groups import TrainerGroups
from graftwork.runner.hidden import HiddenStates
from graftwork.runner.images import ImageStage
from graftwork.runner.inputs import StepInputs
from graftwork.runner.loop import StepLoop
from graftwork.runner.memory import Memory
from graftwork.runner.pooling import Pooler, PoolingModel
from graftwork.runner.processors import Processors
from graftwork.runner.recurrence import RecurrentStates
from graftwork.runner.replay import Replayer
from graftwork.runner.rows import RowTables
from graftwork.runner.runner import Runner
from graftwork.runner.sampling import SamplingStage
from graftwork.runner.sizing import (
    MAIN,
    Sizes,
    choose_page_size,
    pool_pages,
    recurrent_rows,
    sliding_window,
)
from graftwork.runner.speculation.setup import Speculation
from graftwork.runner.stages import Stages, StageTimer
from graftwork.runner.tracing import Tracer
from graftwork.runner.updates import Updates
from graftwork.runner.warmup import Warmup
from graftwork.runner.watchdog import Watchdog
from graftwork.runner.weights import load_weights
from graftwork.scheduler import Scheduler, SchedulerConfig
from graftwork.transport import commands
from graftwork.transport.link import Link
from graftwork.transport.messages import Failed, FromLoop, Limits, Ready, ToLoop

logger = logging.getLogger("graftwork")

_GIB = 2**30


def serve(
    setup: Setup, link: Link[FromLoop, ToLoop], once_ready: Callable[[], None] = lambda: None
) -> None:
    """Send `Ready` and run until `Stop`. Whatever goes wrong is sent as `Failed`."""
    process = setup.get(ProcessOptions)
    timeout = process.watchdog_timeout
    stuck = Failed(f"A step took longer than watchdog_timeout ({timeout:g} s).", False)
    try:
        context = PlatformContext(
            memory_fraction=setup.get(MemoryOptions).mem_fraction_static,
            cache_dir=writable_directory(path, "cache_dir")
            if (path := process.cache_dir)
            else None,
        )
        platform: Platform = setup.build(setup.platform, context)
        watchdog = Watchdog(timeout, lambda: link.send(stuck))
        with closing(watchdog), platform.activate(), torch.inference_mode(), ExitStack() as cleanup:
            loop = _start(setup, platform, link, watchdog, cleanup)
            once_ready()
            try:
                loop.run()
            finally:
                del loop  # The platform can give back only the memory that nothing holds.
    except ConfigurationError as error:
        link.send(Failed(str(error), misconfigured=True))
    except Exception as error:
        logger.exception("The step loop has failed.")
        link.send(Failed(f"{type(error).__name__}: {error}", misconfigured=False))


def _start(
    setup: Setup,
    platform: Platform,
    link: Link[FromLoop, ToLoop],
    watchdog: Watchdog,
    cleanup: ExitStack,
) -> StepLoop:
    assembly = Assembly(setup)
    show_progress = bool(setup.get(ProcessOptions).show_progress)
    scheduling = _scheduler_config(setup, platform)
    assembly.policy_entry(bool(scheduling.priority_sign))  # refused before the weights are read
    memory = setup.get(MemoryOptions)
    page_size = choose_page_size(memory, platform.defaults)
    loader = assembly.loader()
    config = loader.config()
    model = assembly.model(platform, config)
    speculation = Speculation.if_asked(setup, model)
    cache = assembly.cache_entry(model)
    scheduling = _bound_by_states(scheduling, memory, model)
    pooling = model.info if isinstance(model, PoolingModel) else None
    if pooling and pooling.bidirectional:
        scheduling = replace(scheduling, chunked=False)
    length = model.context.context_length
    sizes = Sizes(
        page_size,
        length,
        scheduling.max_running_requests,
        scheduling.prompt_budget if scheduling.chunked else max(scheduling.prompt_budget, length),
        sliding_window(memory, model.context.attention_layers, length, scheduling.chunked),
    )
    sizes = speculation.widen(sizes) if speculation else sizes
    grammars = cleanup.enter_context(closing(GrammarLibrary(setup)))
    runner = _build_runner(assembly, platform, model, sizes, grammars)
    build_router = partial(_build_router, assembly, platform, runner.tables, runner.replayer)
    steps = speculation.verifier(runner, sizes, build_router) if speculation else runner
    load_weights(model, loader, show_progress)
    if adapters := assembly.adapters(platform, model, sizes.max_tokens):
        runner.adapters = AdapterStage(cleanup.enter_context(closing(adapters)), sizes.max_requests)

    warmup = Warmup(runner, sizes.max_requests, sizes.max_prompt_tokens, length)
    page_bytes = runner.attention.page_bytes
    page_bytes[MAIN] += runner.drafter.page_bytes if runner.drafter else 0
    budget, state_bytes = platform.kv_budget(warmup.rehearse), 0
    if states := runner.states:
        asked = bool(setup.get(SchedulingOptions).max_running_requests)
        rows = recurrent_rows(memory, sizes.max_requests, asked, budget, states.slot_bytes)
        states.allocate(rows)
        state_bytes, warmup.max_requests = (rows + 1) * states.slot_bytes, rows
        sizes = replace(sizes, max_requests=rows)
        scheduling = replace(scheduling, max_running_requests=rows)
        logger.info("Recurrent state for %d requests takes %.2f GiB.", rows, state_bytes / _GIB)
    num_pages = pool_pages(memory, sizes, budget - state_bytes, page_bytes)
    runner.attention.allocate(num_pages)
    if runner.drafter:
        runner.drafter.allocate(num_pages[MAIN])
    warmup.record(show_progress)
    scheduler = assembly.scheduler(scheduling, cache, num_pages, sizes)
    if speculation:
        speculation.attach(scheduler, runner)
        assembly.resolved |= speculation.resolved
    stages = Stages(scheduler.plan, steps.launch, steps.sample, steps.collect, scheduler.commit)
    control = _build_control(setup, scheduler, warmup, stages, cleanup)
    scheduler.prerequisites.append(grammars)
    if runner.adapters:
        scheduler.serve_adapters(runner.adapters.backend)
        control.handlers |= runner.adapters.handlers
    control.handlers[commands.SetVocabulary] = partial(_set_vocabulary, grammars, runner.sampling)

    can_overlap = Capability.OVERLAP in setup.platform.provider.capabilities
    overlap = can_overlap and not setup.get(SchedulingOptions).disable_overlap_schedule
    pool_tokens = num_pages[MAIN] * sizes.page_size
    memory_usage = {
        "weight": sum(weight.nbytes for weight in model.context.weights.values()) / _GIB,
        "kvcache": sum(map(mul, num_pages, page_bytes)) / _GIB,
        "token_capacity": pool_tokens,
        **({"recurrent_state": state_bytes / _GIB} if state_bytes else {}),
        **({"adapters": sum(b.nbytes for b in adapters.buffers) / _GIB} if adapters else {}),
    }
    logger.info(
        "Weights take %(weight).2f GiB, and %(token_capacity)d tokens of KV %(kvcache).2f GiB.",
        memory_usage,
    )
    resolved = assembly.resolved | {
        "grammar_backend": grammars.entry.name if grammars.entry else "none",
        "page_size": sizes.page_size,
        "max_running_requests": scheduling.max_running_requests,
        "chunked_prefill_size": scheduling.prompt_budget if scheduling.chunked else -1,
        "enable_mixed_chunk": scheduling.mixed,
        "disable_overlap_schedule": not overlap,
    }
    link.send(
        Ready(
            limits=Limits(
                vocab_size=config.vocab_size,
                context_length=length,
                pool_tokens=pool_tokens,
                pooling=pooling,
            ),
            architecture=config.architecture,
            model_type=str(config.values.get("model_type") or "") or None,
            takes_images=runner.images is not None,
            eos_token_ids=config.eos_token_ids,
            sampling_defaults=dict(config.sampling_defaults),
            resolved=resolved,
            providers=sorted(setup.built),
        )
    )
    return StepLoop(
        scheduler,
        stages,
        control,
        platform,
        link,
        watchdog,
        overlap=overlap,
        memory_usage=memory_usage,
    )


def _build_control(
    setup: Setup, scheduler: Scheduler, warmup: Warmup, stages: Stages, cleanup: ExitStack
) -> Control:
    control, options, runner = Control(scheduler), setup.get(RolloutOptions), warmup.runner
    if setup.get(ProcessOptions).enable_profiler:
        control.handlers[commands.GetStageTimes] = StageTimer(stages).report
    memory = Memory(options, scheduler, warmup)
    groups = TrainerGroups(runner.platform, options.dist_timeout)
    tracer = Tracer(stages, runner.platform, lambda: scheduler.state()["num_steps"])
    cleanup.callback(groups.close)
    cleanup.callback(tracer.close)
    control.handlers |= {
        commands.ReleaseMemory: memory.release,
        commands.ResumeMemory: memory.resume,
        commands.JoinGroup: groups.join,
        commands.LeaveGroup: groups.leave,
        commands.StartTrace: tracer.start,
        commands.StopTrace: tracer.stop,
        **Updates(setup, runner.model, scheduler, memory, groups).handlers,
    }
    return control


def _set_vocabulary(
    grammars: GrammarLibrary, sampling: SamplingStage, command: commands.SetVocabulary
) -> None:
    grammars.set_vocabulary(command)
    sampling.masks.rehearse(sampling.logits)


def _scheduler_config(setup: Setup, platform: Platform) -> SchedulerConfig:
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


def _build_router(
    assembly: Assembly,
    platform: Platform,
    tables: RowTables,
    replayer: Replayer,
    model: Model,
    sizes: Sizes,
) -> AttentionRouter:
    dtype = model.context.dtype
    layout = KVLayout(page_size=sizes.page_size, dtype=assembly.kv_dtype(dtype) or dtype)
    return AttentionRouter(
        model.context.attention_layers,
        lambda phase, spec: assembly.attention(
            AttentionContext(
                platform=platform,
                phase=phase,
                spec=spec,
                dtype=dtype,
                layout=layout,
                page_table=tables.pages[sizes.group_of(spec)],
                max_requests=sizes.max_requests,
                max_tokens=sizes.max_tokens if phase == "prefill" else sizes.max_requests,
                deterministic=assembly.deterministic,
            )
        ),
        dtype,
        layout,
        tables.pages,
        replayer,
        sizes,
    )


def _build_runner(
    assembly: Assembly, platform: Platform, model: Model, sizes: Sizes, grammars: GrammarLibrary
) -> Runner:
    vocab_size = model.context.config.vocab_size
    replayer = Replayer()
    tables = RowTables(platform, sizes, vocab_size)
    inputs = StepInputs(platform, tables.pages, sizes.page_size, sizes.max_tokens)
    attention = _build_router(assembly, platform, tables, replayer, model, sizes)
    sampler, capabilities = assembly.sampler(platform, vocab_size)
    recordable = Capability.RECORDABLE in capabilities
    context = LogitProcessorContext(platform=platform, vocab_size=vocab_size)
    processors = Processors(platform, partial(assembly.logit_processor, context))
    masks = Masks(platform, sampler, grammars)
    sampling = SamplingStage(
        platform, sampler, recordable, tables, inputs.last_tokens, replayer, masks, processors
    )
    hidden_states = HiddenStates(platform, assembly.returns_hidden_states)
    pooler = (
        Pooler(platform, model, sizes.max_requests) if isinstance(model, PoolingModel) else None
    )
    encoder = model.image_encoder
    images = ImageStage(platform, encoder, model.context.dtype, sizes) if encoder else None
    states = RecurrentStates(platform, model.context, replayer, sizes) if model.recurrent else None
    return Runner(
        platform,
        model,
        tables,
        inputs,
        attention,
        sampling,
        replayer,
        hidden_states,
        pooler,
        images,
        states,
    )
