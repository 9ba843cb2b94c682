"""Reads the options for speculation, and builds both its halves."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from graftwork.api import (
    Capability,
    ConfigurationError,
    DraftCheckpoint,
    Loader,
    LoaderContext,
    Model,
    ModelConfig,
    ModelContext,
    Proposer,
    ProposerContext,
)
from graftwork.registry import Setup
from graftwork.registry.settings import DeterminismOptions, ModelOptions, SpeculationOptions
from graftwork.runner.attention import AttentionRouter
from graftwork.runner.pooling import PoolingModel
from graftwork.runner.quantization import choose_quantization, with_quantization
from graftwork.runner.runner import Runner
from graftwork.runner.sizing import Sizes
from graftwork.runner.speculation.drafter import Drafter, Shared
from graftwork.runner.speculation.leniency import Leniency
from graftwork.runner.speculation.verifier import Verifier
from graftwork.runner.weights import load_weights
from graftwork.scheduler import Scheduler
from graftwork.scheduler.draft_length import AdaptiveLength, DraftLength

logger = logging.getLogger("graftwork")

_DEFAULT_DRAFTS = 7
_MOST_QUERIES = 256
"""Past this a step's time grows with its tokens on any device, and drafts can't pay."""
_VOCABULARY_SLACK = 0.02

RouterFactory = Callable[[Model, Sizes], AttentionRouter]


class Speculation:
    def __init__(self, setup: Setup, target: Model) -> None:
        self._setup = setup
        self._options = options = setup.get(SpeculationOptions)
        self._entry = setup.choose("proposer")
        architecture = target.context.config.architecture
        if target.recurrent or isinstance(target, PoolingModel):
            why = "its recurrent layers can't take a token back"
            raise ConfigurationError(
                f"The {self._entry} can't draft for {architecture}, as "
                f"{why if target.recurrent else 'it generates nothing'}. "
                "Leave speculative_algorithm unset."
            )
        if options.speculative_eagle_topk > 1:
            logger.warning("speculative_eagle_topk has no effect: drafts are chains, not trees.")
        steps, tokens = options.speculative_num_steps, options.speculative_num_draft_tokens
        self._max_drafts = min(
            filter(None, (steps, tokens and tokens - 1)), default=_DEFAULT_DRAFTS
        )
        self._thresholds = (
            options.speculative_accept_threshold_single,
            options.speculative_accept_threshold_acc,
        )
        if (
            min(self._thresholds) < 1
            and setup.get(DeterminismOptions).enable_deterministic_inference
        ):
            raise ConfigurationError(
                "A speculative_accept_threshold below 1 makes the output depend on what is "
                "drafted. Leave both at 1, or turn off enable_deterministic_inference."
            )

    @classmethod
    def if_asked(cls, setup: Setup, target: Model) -> "Speculation | None":
        if setup.named("proposer"):
            return cls(setup, target)
        usual = vars(SpeculationOptions())
        for name, value in vars(setup.get(SpeculationOptions)).items():
            if value != usual[name]:
                logger.warning("%s has no effect without speculative_algorithm.", name)
        return None

    @property
    def resolved(self) -> dict[str, int]:
        return {
            "speculative_num_steps": self._max_drafts,
            "speculative_num_draft_tokens": self._max_drafts + 1,
            "speculative_eagle_topk": 1,
        }

    def widen(self, sizes: Sizes) -> Sizes:
        """To the runner, each draft is one more request."""
        with_drafts = min(sizes.max_requests * (1 + self._max_drafts), _MOST_QUERIES)
        self._max_queries = max(sizes.max_requests, with_drafts)
        return replace(sizes, max_requests=self._max_queries)

    def verifier(self, runner: Runner, sizes: Sizes, build_router: RouterFactory) -> Verifier:
        def load(checkpoint: DraftCheckpoint) -> Proposer:
            if runner.drafter:
                raise ConfigurationError(f"The {self._entry} loads more than one draft model.")
            model, own_sizes = self._load(checkpoint, runner.model), replace(sizes, window=None)
            sampling = runner.sampling
            shared = Shared(
                runner.tables,
                runner.replayer,
                sampling.sampler,
                sampling.recordable,
                sampling.logits,
            )
            runner.drafter = Drafter(
                context, model, build_router(model, own_sizes), shared, own_sizes
            )
            return runner.drafter

        context = ProposerContext(
            platform=runner.platform, target=runner.model, max_drafts=self._max_drafts, load=load
        )
        proposer = cast(Proposer, self._setup.build(self._entry, context))
        is_exact = min(self._thresholds) == 1
        leniency = None if is_exact else Leniency(runner.platform, *self._thresholds)
        return Verifier(runner, proposer, leniency)

    def attach(self, scheduler: Scheduler, runner: Runner) -> None:
        kind = AdaptiveLength if self._options.speculative_adaptive else DraftLength
        lookahead = runner.drafter.lookahead if runner.drafter else 0
        scheduler.draft(kind(self._max_drafts), self._max_queries, lookahead)

    def _load(self, checkpoint: DraftCheckpoint, target: Model) -> Model:
        loader = self._open(checkpoint)
        config, theirs = loader.config(), target.context
        difference = abs(config.vocab_size - theirs.config.vocab_size)
        if difference > theirs.config.vocab_size * _VOCABULARY_SLACK:
            raise ConfigurationError(
                f"The draft model {checkpoint.path} has {config.vocab_size} tokens, and the target "
                f"{theirs.config.vocab_size}. Choose one with the target's tokenizer."
            )
        model = self._build(checkpoint, config, target)
        load_weights(model, loader, show_progress=False)
        return model

    def _open(self, checkpoint: DraftCheckpoint) -> Loader:
        setup, name = self._setup, checkpoint.load_format
        options = setup.get(ModelOptions)
        source = replace(options.source(checkpoint.path), revision=checkpoint.revision)
        context = LoaderContext(source=source, seed=options.random_seed or 0)
        if name in (None, "auto"):
            entries = setup.candidates("loader", subject=checkpoint.path)
        else:
            entries = [setup.lookup("loader", name)]
        loaders: list[Loader] = list(map(partial(setup.build, context=context), entries))
        return next((loader for loader in loaders if loader.has_weights()), loaders[0])

    def _build(self, checkpoint: DraftCheckpoint, config: ModelConfig, target: Model) -> Model:
        theirs = target.context
        context = ModelContext(
            config=config,
            context_length=theirs.context_length,
            device=theirs.device,
            dtype=theirs.dtype,
            kernels=theirs.kernels,
            takes_images=False,
        )
        if checkpoint.head:
            return checkpoint.head(context)
        entry = self._setup.choose("model", subject=config.architecture)
        context = replace(context, context_length=min(theirs.context_length, config.max_length))
        if config.quantization and (chosen := choose_quantization(self._setup, entry, config)):
            context = with_quantization(self._setup, chosen, entry, context)
        generates = Capability.BIDIRECTIONAL not in entry.provider.capabilities
        model: Model | None = self._setup.build(entry, context) if generates else None
        if model is None or model.recurrent:
            raise ConfigurationError(
                f"{config.architecture} in {checkpoint.path} can't draft. Choose a model that "
                "generates and has no recurrent layers."
            )
        return model
