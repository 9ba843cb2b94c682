"""Starts the step loop and loads the tokenizer."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

from graftwork.api import (
    ConfigurationError,
    Detokenizer,
    DetokenizerContext,
    EngineError,
    Tokenizer,
)
from graftwork.api.middleware import Middleware, MiddlewareContext
from graftwork.api.observers import Observer, ObserverContext
from graftwork.frontend.hosts import Host, ProcessHost, ThreadHost
from graftwork.frontend.intake.common import Intake
from graftwork.frontend.intake.grammars import GrammarMenu
from graftwork.frontend.intake.images import Images
from graftwork.frontend.intake.pairing import Pairing
from graftwork.frontend.intake.pinning import Pinning
from graftwork.frontend.intake.processors import ProcessorMenu
from graftwork.frontend.intake.sampling import check_preferred_ids, parse_preferred
from graftwork.frontend.nodes.leading import LeadingHost
from graftwork.frontend.observers import Observers
from graftwork.frontend.parsers import Parsers
from graftwork.registry import Entry, Setup
from graftwork.registry.conflicts import refuse_conflicts
from graftwork.registry.loading import open_loader, open_tokenizer
from graftwork.registry.nodes import locate
from graftwork.registry.settings import (
    AdapterOptions,
    DisaggregationOptions,
    FrontendOptions,
    HookOptions,
    ModelOptions,
    ProcessOptions,
    SchedulingOptions,
)
from graftwork.transport.commands import Command
from graftwork.transport.messages import Call, Failed, Ready, ReplicaChanged, Reply
from graftwork.transport.sockets import OWNER

_LOOP_KINDS = ("platform", "attention", "kernels", "sampler", "policy", "cache", "loader", "model")
_TEXT_KINDS = ("tokenizer", "detokenizer")


@dataclass(frozen=True)
class Started:
    host: Host
    ready: Ready
    intake: Intake
    middleware: dict[Entry, Middleware]
    observers: dict[Entry, Observer]
    profiler: Entry | None


def start(setup: Setup, host: Host | None = None) -> Started:
    """Block until the engine can serve, with `host`'s loop or a new one.

    Leaves nothing running if it raises.
    """
    model, options = setup.get(ModelOptions), setup.get(FrontendOptions)
    setup.require(_LOOP_KINDS if options.skip_tokenizer_init else _LOOP_KINDS + _TEXT_KINDS)
    if not model.model_path:
        raise ConfigurationError("Give model_path: a checkpoint directory or a Hub id.")
    refuse_conflicts(setup)
    setup.check_optional_names()
    profiler = _choose_profiler(setup)
    processors, pinning, pairing = ProcessorMenu(setup), Pinning(setup), Pairing(setup)
    preferred_params = parse_preferred(options)
    in_process = setup.get(ProcessOptions).in_process
    middleware_entries = setup.enabled("middleware", setup.get(HookOptions).middleware)
    observer_entries = setup.enabled("observer", setup.get(HookOptions).observers)
    observers: dict[Entry, Observer] = {}
    host = host or _new_host(setup)
    try:
        # Two threads gain nothing by loading at once, and could trip over each other's imports.
        ready = host.wait_until_ready() if in_process else None
        tokenizer, detokenizer = (None, None) if options.skip_tokenizer_init else _load_text(setup)
        parsers = Parsers(setup, tokenizer)
        ready = ready or host.wait_until_ready()
        check_preferred_ids(preferred_params, ready.limits.vocab_size)
        context = MiddlewareContext(tokenizer=tokenizer, is_embedding=bool(ready.limits.pooling))
        middleware = {entry: setup.build(entry, context) for entry in middleware_entries}
        for entry in observer_entries:
            observers[entry] = setup.build(entry, _observer_context(setup, tokenizer, host))
        on_demand = {("logit_processor", name) for name in processors.names}
        built_by_calls = filter(None, [profiler, *setup.registry.entries("trainer_group")])
        on_demand |= {(entry.kind.name, entry.name) for entry in built_by_calls}
        eos_token_ids = end_token_ids(ready.eos_token_ids, tokenizer, ready.limits.vocab_size)
        grammars = GrammarMenu(setup, tokenizer, parsers, eos_token_ids)
        on_demand |= {("grammar", grammars.backend.name)} if grammars.backend else set()
        images = Images(setup, ready, tokenizer)
        if host.seat == OWNER:
            if not ready.limits.pooling:
                _call(host, grammars.vocabulary(ready.limits.vocab_size))
            setup.warn_about_unused_options({*setup.built, *ready.providers, *on_demand})
        intake = Intake(
            limits=ready.limits,
            eos_token_ids=eos_token_ids,
            tokenizer=tokenizer,
            detokenizer=detokenizer,
            parsers=parsers,
            options=options,
            preferred_params=preferred_params,
            processors=processors,
            grammars=grammars,
            images=images,
            pinning=pinning,
            pairing=pairing,
            has_priorities=setup.get(SchedulingOptions).enable_priority_scheduling,
            takes_adapters=setup.get(AdapterOptions).enabled,
            seeds=random.Random(_seed(model, host)),
        )
    except BaseException:
        host.stop(patient=False)
        Observers(observers).close()
        raise
    return Started(host, ready, intake, middleware, observers, profiler)


def end_token_ids(
    configured: Iterable[int], tokenizer: Tokenizer | None, vocab_size: int
) -> frozenset[int]:
    ids = (*configured, *(tokenizer.eos_token_ids if tokenizer else ()))
    return frozenset(id_ for id_ in ids if 0 <= id_ < vocab_size)


def _choose_profiler(setup: Setup) -> Entry | None:
    try:
        return setup.choose("profiler")
    except ConfigurationError:  # An engine serves without one, and `start_profile` says why.
        return None


def _new_host(setup: Setup) -> Host:
    if locate(setup).count > 1:
        return LeadingHost(setup)
    return ThreadHost(setup) if setup.get(ProcessOptions).in_process else ProcessHost(setup)


def _call(host: Host, command: Command | None) -> None:
    """Run a command while nothing else uses the link."""
    if command is None:
        return
    host.link.send(Call(0, command))
    while not (messages := host.receive()):
        pass
    for news in messages:
        if isinstance(news, ReplicaChanged):
            raise EngineError(news.loss)
    if isinstance(answer := messages[-1], Failed):
        raise EngineError(answer.message)
    if isinstance(answer, Reply) and answer.refusal:
        raise ConfigurationError(answer.refusal)


def _seed(model: ModelOptions, host: Host) -> int | str | None:
    """Front ends that drew the same seeds would give the same samples."""
    return model.random_seed if host.seat == OWNER else f"{model.random_seed} {host.seat}"


def _observer_context(setup: Setup, tokenizer: Tokenizer | None, host: Host) -> ObserverContext:
    model = setup.get(ModelOptions)
    return ObserverContext(
        served_model_name=model.served_model_name or model.source().path,
        tokenizer=tokenizer,
        role=setup.get(DisaggregationOptions).role,
        worker=host.seat,
        directory=host.directory,
    )


def _load_text(setup: Setup) -> tuple[Tokenizer, Detokenizer]:
    try:
        tokenizer = open_tokenizer(setup)
    except ConfigurationError:
        open_loader(setup)[1].config()  # If the path is no checkpoint at all, say that instead.
        raise
    context = DetokenizerContext(tokenizer=tokenizer)
    return tokenizer, setup.build(setup.choose("detokenizer"), context)
