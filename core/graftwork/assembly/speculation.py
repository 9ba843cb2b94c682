"""Reads the options for speculation, and builds both its halves."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from graftwork.api import (
    ConfigurationError,
    DraftCheckpoint,
    DraftPolicyContext,
    Loader,
    Model,
    ModelConfig,
    ModelContext,
    Platform,
    Proposer,
    ProposerContext,
)
from graftwork.assembly.providers import Assembly
from graftwork.registry import Setup
from graftwork.registry.loading import open_loader
from graftwork.registry.settings import DeterminismOptions, SpeculationOptions
from graftwork.runner.attention import AttentionRouter
from graftwork.runner.pooling import PoolingModel
from graftwork.runner.runner import Runner
from graftwork.runner.sizing import Sizes
from graftwork.runner.speculation.drafter import Drafter, Shared
from graftwork.runner.speculation.leniency import Leniency
from graftwork.runner.speculation.verifier import Verifier
from graftwork.runner.weights import load_weights
from graftwork.scheduler import Scheduler

logger = logging.getLogger("graftwork")

_DEFAULT_DRAFTS = 7
_MOST_QUERIES = 256
"""Past this a step's time grows with its tokens on any device, and drafts can't pay."""
_VOCABULARY_SLACK = 0.02
"""Models of one tokenizer pad their vocabularies differently."""
_TARGET_ONLY: dict[str, Any] = {
    "model": None,
    "model_impl": None,
    "quantization": None,
    "cpu_offload_gb": 0,
    "enable_lora": None,
    "lora_paths": None,
    "json_model_override_args": "{}",
}

RouterFactory = Callable[[Model, Sizes], AttentionRouter]


class Speculation:
    def __init__(self, setup: Setup, target: Model) -> None:
        self._setup = setup
        self._options = options = setup.get(SpeculationOptions)
        self._entry, self._policy = setup.choose("proposer"), setup.choose("draft_policy")
        if obstacle := _obstacle(target):
            raise ConfigurationError(
                f"The {self._entry} can't draft for {target.context.config.architecture}, as "
                f"{obstacle}. Leave speculative_algorithm unset."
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
    def resolved(self) -> dict[str, int | str]:
        return {
            "speculative_draft_policy": self._policy.name,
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
            model = _load(self._setup, runner.platform, checkpoint, runner.model)
            own_sizes = replace(sizes, window=None)  # All its layers use the main pages.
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
        policy = self._setup.build(self._policy, DraftPolicyContext(max_drafts=self._max_drafts))
        lookahead = runner.drafter.lookahead if runner.drafter else 0
        scheduler.draft(policy, self._max_queries, lookahead)


def open_draft(
    setup: Setup, checkpoint: DraftCheckpoint, target: Model
) -> tuple[Loader, ModelConfig, dict[str, Any]]:
    """Also gives the options in which the draft model differs from the target."""
    theirs = target.context
    is_divided = theirs.ranks or theirs.stage.count > 1
    if checkpoint.head and is_divided and not theirs.lends_vocabulary:
        raise ConfigurationError(
            f"The draft head {checkpoint.path} borrows the target's layers, which ranks divide. "
            "Its proposer must declare Capability.DRAFT_HEAD."
        )
    own = _TARGET_ONLY | {"model_path": checkpoint.path, "revision": checkpoint.revision}
    own |= {"dtype": str(theirs.dtype).removeprefix("torch."), "enable_multimodal": False}
    named = setup.named("quantization")
    if named and (switch := named.provider.selected_by) and switch in setup.given:
        own[switch] = getattr(named.provider.options, switch)  # Its default.
    if checkpoint.load_format:
        own["load_format"] = checkpoint.load_format
    _, loader = open_loader(Setup({**setup.given, **own}))
    config, path = loader.config(), loader.context.source.path
    if abs(config.vocab_size / theirs.config.vocab_size - 1) > _VOCABULARY_SLACK:
        raise ConfigurationError(
            f"The draft model {path} has {config.vocab_size} tokens, and the target "
            f"{theirs.config.vocab_size}. Choose one with the target's tokenizer."
        )
    return loader, config, own


def _load(setup: Setup, platform: Platform, checkpoint: DraftCheckpoint, target: Model) -> Model:
    loader, config, own = open_draft(setup, checkpoint, target)
    theirs, path = target.context, loader.context.source.path
    if checkpoint.head:
        model: Model = checkpoint.head(
            ModelContext(
                config=config,
                context_length=theirs.context_length,
                device=theirs.device,
                dtype=theirs.dtype,
                kernels=theirs.kernels,
            )
        )
    else:
        own["context_length"] = min(theirs.context_length, config.max_length)
        model = Assembly(Setup({**setup.given, **own})).model(platform, config)
    if obstacle := _obstacle(model):
        raise ConfigurationError(
            f"{config.architecture} in {path} can't draft, as {obstacle}. Choose another."
        )
    load_weights(model, loader, show_progress=False)
    return model


def _obstacle(model: Model) -> str | None:
    if isinstance(model, PoolingModel):
        return "it generates nothing"
    return "its recurrent layers can't take a token back" if model.recurrent else None
