"""Chooses and builds the providers that run in the step loop."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from graftwork.api import (
    AttentionBackend,
    AttentionContext,
    CacheContext,
    CacheTier,
    Capability,
    ConfigurationError,
    KernelContext,
    Kernels,
    Loader,
    LogitProcessor,
    LogitProcessorContext,
    LoraBackend,
    LoraContext,
    Model,
    ModelConfig,
    ModelContext,
    Platform,
    PolicyContext,
    PoolerContext,
    PoolingConfig,
    Sampler,
    SamplerContext,
)
from graftwork.assembly.expert_kernels import WithExpertsFrom
from graftwork.assembly.offload import Offload
from graftwork.assembly.quantization import (
    choose_quantization,
    require_adaptable,
    require_packed,
    with_quantization,
)
from graftwork.registry import Entry, Setup
from graftwork.registry.loading import open_loader
from graftwork.registry.prepared import follow_prepared
from graftwork.registry.settings import (
    AdapterOptions,
    DeterminismOptions,
    FrontendOptions,
    ModelOptions,
    ProviderOptions,
)
from graftwork.runner.part import Part
from graftwork.runner.pooling import PoolingModel
from graftwork.runner.sizing import MAIN, SLIDING, Sizes
from graftwork.scheduler import PagePool, Scheduler, SchedulerConfig, SlidingPool
from graftwork.scheduler.tiered import TieredPool

logger = logging.getLogger("graftwork")

_DTYPES = {
    "half": "float16",
    "float": "float32",
    "bf16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}

DeviceContext = AttentionContext | KernelContext | LoraContext | SamplerContext


class Assembly:
    def __init__(self, setup: Setup, part: Part | None = None) -> None:
        self._setup = setup
        self.part = part or Part()
        self._model = setup.get(ModelOptions)
        self._determinism = setup.get(DeterminismOptions)
        self.deterministic = self._determinism.enable_deterministic_inference
        self.returns_hidden_states = setup.get(FrontendOptions).enable_return_hidden_states
        self._lora: Entry | None = None
        self.resolved: dict[str, Any] = {"device": setup.platform.name}
        """What was chosen, by option."""
        if self._determinism.deterministic_attention_backend and not self.deterministic:
            raise ConfigurationError(
                "deterministic_attention_backend needs enable_deterministic_inference."
            )

    def loader(self) -> Loader:
        self.resolved["load_format"], loader = open_loader(self._setup)
        return loader

    def dtype(self, platform: Platform, config: ModelConfig) -> torch.dtype:
        wanted, stored = self._model.dtype, named_dtype(config.dtype) if config.dtype else None
        dtype: torch.dtype = (
            platform.choose_dtype(stored) if wanted == "auto" else named_dtype(wanted)
        )
        self.resolved["dtype"] = str(dtype).removeprefix("torch.")
        return dtype

    def kv_dtype(self, dtype: torch.dtype) -> torch.dtype | None:
        """The pool's type, if it isn't the model's `dtype`."""
        wanted = self._model.kv_cache_dtype
        return None if wanted == "auto" or named_dtype(wanted) == dtype else named_dtype(wanted)

    def choose_model(self, config: ModelConfig) -> tuple[Entry, PoolingConfig | None]:
        self._setup = follow_prepared(self._setup, config)
        [entry] = self.suitable([self._setup.choose("model", subject=config.architecture)])
        self.part.check(entry, config)
        pooling = config.pooling() if self._is_embedding(entry, config) else None
        if self._setup.get(AdapterOptions).enabled:
            self._lora = self._lora_entry(entry, config, pools=pooling is not None)
        if (length := self._model.context_length or 0) > config.max_length:
            raise ConfigurationError(
                f"context_length={length} is past the model's limit of {config.max_length}. Lower "
                "it, or raise the limit in the model's config with json_model_override_args."
            )
        return entry, pooling

    def quantization(self, model: Entry, config: ModelConfig) -> Entry | None:
        entry = choose_quantization(self._setup, model, config)
        if entry and self._lora:
            require_adaptable(self._setup, entry, config)
        return entry

    def model(self, platform: Platform, config: ModelConfig) -> Model:
        entry, pooling = self.choose_model(config)
        usual = min(config.max_length, (pooling and pooling.max_length) or config.max_length)
        length = self._model.context_length or usual
        dtype = self.dtype(platform, config)
        self.resolved |= {"context_length": length, "model_impl": entry.name}
        self.resolved["is_embedding"] = pooling is not None
        context = ModelContext(
            config=config,
            context_length=length,
            device=platform.device,
            dtype=dtype,
            kernels=self.kernels(platform, dtype),
            ranks=self.part.ranks,
            expert_group=self.part.expert_group,
            stage=self.part.stage,
            lends_vocabulary=self.part.leads and self._has_draft_head(),
            least=self.part.least,
            is_embedding=pooling is not None,
            takes_images=self._model.enable_multimodal is not False
            and not self._model.disable_multimodal,
        )
        if chosen := self.quantization(entry, config):
            self.resolved["quantization"] = chosen.name
            context = with_quantization(self._setup, chosen, entry, context)
        offload = Offload(platform, gib) if (gib := self._model.cpu_offload_gb) else None
        context = replace(context, offload=offload.allocate) if offload else context
        model: Model = self._setup.build(entry, context)
        if offload:
            offload.report()
        if chosen:
            require_packed(chosen, context)
        return self._with_pooler(model, entry, pooling) if pooling else model

    def _with_pooler(self, model: Model, entry: Entry, config: PoolingConfig) -> Model:
        pooler = self._setup.choose("pooler")
        self.resolved["pooler"] = pooler.name
        bidirectional = Capability.BIDIRECTIONAL in entry.provider.capabilities
        context = PoolerContext(model=model, config=config, bidirectional=bidirectional)
        return PoolingModel(context, partial(self._setup.build, pooler))

    def _has_draft_head(self) -> bool:
        proposer = self._setup.named("proposer")
        return proposer is not None and Capability.DRAFT_HEAD in proposer.provider.capabilities

    def _is_embedding(self, entry: Entry, config: ModelConfig) -> bool:
        capabilities = entry.provider.capabilities
        if Capability.POOLING not in capabilities:
            if self._model.is_embedding:
                raise ConfigurationError(
                    f"The {entry} can't serve {config.architecture} with is_embedding. "
                    "Leave that out, or use a model of another architecture."
                )
            return False
        wanted = self._model.is_embedding or config.classifies
        if wanted and self.deterministic:
            raise ConfigurationError(
                "Pooling isn't deterministic. Turn off enable_deterministic_inference."
            )
        return wanted or Capability.BIDIRECTIONAL in capabilities

    def _lora_entry(self, model: Entry, config: ModelConfig, *, pools: bool) -> Entry:
        if pools or Capability.ADAPTERS not in model.provider.capabilities:
            raise ConfigurationError(
                f"The {model} takes no LoRA adapters for {config.architecture}"
                f"{' when it embeds or classifies' * pools}. Leave enable_lora and lora_paths "
                "unset, and merge the adapter into the checkpoint."
            )
        return self.suitable(self._setup.candidates("lora"))[0]

    def adapters(self, platform: Platform, model: Model, max_tokens: int) -> LoraBackend | None:
        if not self._lora:
            return None
        self.resolved |= {"enable_lora": True, "lora_backend": self._lora.name}
        context = LoraContext(
            platform=platform,
            model=model,
            max_tokens=max_tokens,
            initial=self._setup.get(AdapterOptions).lora_paths,
            download_dir=self._model.download_dir,
        )
        return cast(LoraBackend, self._build_on_device(self._lora, context))

    def attention(self, context: AttentionContext) -> tuple[AttentionBackend, Collection[str]]:
        """The first candidate for the context's phase that accepts it."""
        option = f"{context.phase}_attention_backend"
        name = self._determinism.deterministic_attention_backend or getattr(
            self._setup.get(ProviderOptions), option
        )
        if name not in (None, "auto"):
            entries = [self._setup.lookup("attention", name)]
        else:
            entries = self._setup.candidates("attention", role=f"{context.phase}_attention")
        refusals = []
        for entry in self.suitable(entries, context.dtype):
            if lacking := context.spec.needs.difference(entry.provider.capabilities):
                refusals.append(
                    f"The {entry} lacks {' and '.join(sorted(lacking))}, which this model needs. "
                    f"Choose another with {option}."
                )
                continue
            try:
                backend = self._build_on_device(entry, context)
            except ConfigurationError as error:
                refusals.append(f"The {entry} can't serve this model: {error}")
            else:
                self.resolved[option] = entry.name
                return backend, entry.provider.capabilities
        raise ConfigurationError("\n".join(refusals))

    def sampler(self, platform: Platform, vocab_size: int) -> tuple[Sampler, Collection[str]]:
        entry = self.suitable(self._setup.candidates("sampler"))[0]
        self.resolved["sampling_backend"] = entry.name
        context = SamplerContext(platform=platform, vocab_size=vocab_size)
        return self._build_on_device(entry, context), entry.provider.capabilities

    def logit_processor(self, context: LogitProcessorContext, name: str) -> LogitProcessor:
        entry = self._setup.lookup("logit_processor", name)
        return cast(LogitProcessor, self._setup.build(entry, context))

    def policy_entry(self, with_priorities: bool) -> Entry:
        entry = self._setup.choose("policy")
        if with_priorities and Capability.PRIORITIES not in entry.provider.capabilities:
            policies = self._setup.registry.entries("policy")
            able = [e.name for e in policies if Capability.PRIORITIES in e.provider.capabilities]
            raise ConfigurationError(
                f"The {entry} ignores priorities, so enable_priority_scheduling can't be used "
                f"with it. Set schedule_policy to one of: {', '.join(able) or 'none installed'}."
            )
        return entry

    def cache_entry(self, model: Model) -> Entry:
        if not model.recurrent:
            return self._setup.choose("cache")
        named, none = self._setup.named("cache"), self._setup.lookup("cache", "none")
        why = f"{model.context.config.architecture} has recurrent layers, so no prefix is reused."
        if named not in (None, none):
            raise ConfigurationError(f"The {named} can't be used: {why} Leave cache_backend unset.")
        logger.info("%s", why)
        return none

    def scheduler(
        self,
        config: SchedulerConfig,
        cache: Entry,
        num_pages: Sequence[int],
        sizes: Sizes,
        tier: CacheTier | None = None,
    ) -> Scheduler:
        page_size = sizes.page_size
        policy = self.policy_entry(bool(config.priority_sign))
        self.resolved |= {"cache_backend": cache.name, "schedule_policy": policy.name}
        build_pool = partial(TieredPool, tier.index) if tier else PagePool
        pool = build_pool(
            num_pages[MAIN],
            page_size,
            lambda in_use: self._setup.build(
                cache, CacheContext(page_size=page_size, in_use=in_use)
            ),
            SlidingPool(num_pages[SLIDING], page_size, sizes.window) if sizes.window else None,
        )
        context = PolicyContext(
            page_size=page_size,
            seed=self._model.random_seed or 0,
            cached_pages=cast(Any, pool.cached_prefix),
        )
        return Scheduler(config, pool, partial(self._setup.build, policy, context))

    def kernels(self, platform: Platform, dtype: torch.dtype) -> Kernels:
        """A chain: the chosen provider, with the platform's other preferences behind it."""
        first = self.suitable(self._setup.candidates("kernels"), dtype)[0]
        preferred = self._setup.preferred("kernels")
        rest = preferred[preferred.index(first) + 1 :] if first in preferred else preferred
        self.resolved["kernel_backend"] = first.name
        self._setup.warn_if_best_is_unusable("kernels", first)
        context = KernelContext(platform=platform, dtype=dtype, deterministic=self.deterministic)
        context = replace(context, kv_dtype=self.kv_dtype(dtype))
        for entry in reversed(self.suitable([first, *rest], dtype)):
            context = replace(context, fallback=self._build_on_device(entry, context))
        name = self._setup.get(ProviderOptions).moe_runner_backend
        if name in (None, "auto"):
            return cast(Kernels, context.fallback)
        [entry] = self.suitable([self._setup.lookup("kernels", name)])
        experts = self._build_on_device(entry, replace(context, kv_dtype=None))
        return WithExpertsFrom(context, experts)

    def suitable(self, entries: list[Entry], dtype: torch.dtype | None = None) -> list[Entry]:
        """Those that can do as the options ask. For users of the pool, give the model's `dtype`."""
        refusals = {}
        if dtype and self.kv_dtype(dtype):
            refusals[Capability.KV_DTYPES] = (
                f"can't use kv_cache_dtype={self._model.kv_cache_dtype}. Choose another, or leave "
                "kv_cache_dtype at auto."
            )
        if self.deterministic:
            refusals[Capability.DETERMINISTIC] = (
                "isn't deterministic. Choose another, or turn off enable_deterministic_inference."
            )
        for needed, refusal in refusals.items():
            if not (able := [e for e in entries if needed in e.provider.capabilities]):
                raise ConfigurationError(f"The {entries[0]} {refusal}")
            entries = able
        return entries

    def _build_on_device(self, entry: Entry, context: DeviceContext) -> Any:
        """Where a dry run parts from a start."""
        return self._setup.build(entry, context)


def named_dtype(dtype: str) -> Any:
    return getattr(torch, _DTYPES.get(dtype, dtype), None)
