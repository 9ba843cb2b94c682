"""Starts the step loop and loads the tokenizer."""

import random

from graftwork.api import (
    ConfigurationError,
    Detokenizer,
    DetokenizerContext,
    Tokenizer,
    TokenizerContext,
)
from graftwork.frontend.hosts import Host, ProcessHost, ThreadHost
from graftwork.frontend.intake import Intake
from graftwork.frontend.parsers import Parsers
from graftwork.frontend.processors import ProcessorMenu
from graftwork.frontend.sampling import check_preferred_ids, parse_preferred
from graftwork.registry import Setup
from graftwork.registry.settings import (
    FrontendOptions,
    ModelOptions,
    ProcessOptions,
    RolloutOptions,
    SchedulingOptions,
)
from graftwork.runner.loading import open_loader
from graftwork.transport.messages import Ready

_LOOP_KINDS = ("platform", "attention", "kernels", "sampler", "policy", "cache", "loader", "model")
_TEXT_KINDS = ("tokenizer", "detokenizer")


def start(setup: Setup) -> tuple[Host, Ready, Intake]:
    """Block until the engine can serve. Leaves nothing running if it raises."""
    model, options = setup.get(ModelOptions), setup.get(FrontendOptions)
    setup.require(_LOOP_KINDS if options.skip_tokenizer_init else _LOOP_KINDS + _TEXT_KINDS)
    if not model.model_path:
        raise ConfigurationError("Give model_path: a checkpoint directory or a Hub id.")
    rollouts = setup.get(RolloutOptions)
    if rollouts.enable_weights_cpu_backup and not rollouts.enable_memory_saver:
        raise ConfigurationError("enable_weights_cpu_backup needs enable_memory_saver.")
    processors = ProcessorMenu(setup)
    preferred_params = parse_preferred(options.preferred_sampling_params)
    in_process = setup.get(ProcessOptions).in_process
    host = ThreadHost(setup) if in_process else ProcessHost(setup)
    try:
        # Two threads gain nothing by loading at once, and could trip over each other's imports.
        ready = host.wait_until_ready() if in_process else None
        tokenizer, detokenizer = (None, None) if options.skip_tokenizer_init else _load_text(setup)
        parsers = Parsers(setup, tokenizer)
        ready = ready or host.wait_until_ready()
        check_preferred_ids(preferred_params, ready.limits.vocab_size)
        on_demand = {("logit_processor", name) for name in processors.names}
        setup.warn_about_unused_options({*setup.built, *ready.providers, *on_demand})
        eos = (*ready.eos_token_ids, *(tokenizer.eos_token_ids if tokenizer else ()))
        intake = Intake(
            limits=ready.limits,
            eos_token_ids=frozenset(id_ for id_ in eos if 0 <= id_ < ready.limits.vocab_size),
            tokenizer=tokenizer,
            detokenizer=detokenizer,
            parsers=parsers,
            options=options,
            preferred_params=preferred_params,
            processors=processors,
            has_priorities=setup.get(SchedulingOptions).enable_priority_scheduling,
            seeds=random.Random(model.random_seed),
        )
    except BaseException:
        host.stop(patient=False)
        raise
    return host, ready, intake


def _load_text(setup: Setup) -> tuple[Tokenizer, Detokenizer]:
    source = setup.get(ModelOptions).source(setup.get(FrontendOptions).tokenizer_path)
    try:
        entry = setup.choose("tokenizer", subject=source.path)
        tokenizer = setup.build(entry, TokenizerContext(source=source))
    except ConfigurationError:
        open_loader(setup)[1].config()  # If the path is no checkpoint at all, say that instead.
        raise
    context = DetokenizerContext(tokenizer=tokenizer)
    return tokenizer, setup.build(setup.choose("detokenizer"), context)
