"""The whole plugin API. Importing it loads nothing heavy."""

from graftwork.api.attention import (
    AttentionBackend,
    AttentionBatch,
    AttentionContext,
    AttentionSpec,
    KVLayout,
    LayerKV,
    PageTable,
    Phase,
    SharedPrefix,
)
from graftwork.api.cache import CacheContext, CacheKey, PrefixCache, PrefixMatch
from graftwork.api.commands import Command, CommandContext, CommandProvider
from graftwork.api.errors import ConfigurationError, EngineError, OverloadedError, RequestError
from graftwork.api.hardware import Download, Platform, PlatformContext, PlatformDefaults, Recorder
from graftwork.api.hookspecs import hookimpl
from graftwork.api.kernels import KernelContext, Kernels
from graftwork.api.loading import Loader, LoaderContext, ModelConfig, Source, WeightRequest
from graftwork.api.models import Batch, Model, ModelContext
from graftwork.api.options import option
from graftwork.api.processors import (
    CustomLogitProcessor,
    LogitBatch,
    LogitProcessor,
    LogitProcessorContext,
    LogitRequest,
)
from graftwork.api.providers import API_VERSION, Capability, Context, PlatformProvider, Provider
from graftwork.api.sampling import Sampler, SamplerContext, SamplingBatch, SamplingTables
from graftwork.api.scheduling import PolicyContext, RequestView, SchedulingPolicy
from graftwork.api.text import (
    Chat,
    Detokenizer,
    DetokenizerContext,
    TextDelta,
    TextRequest,
    TextStream,
    Tokenizer,
    TokenizerContext,
)

__all__ = [
    "API_VERSION",
    "AttentionBackend",
    "AttentionBatch",
    "AttentionContext",
    "AttentionSpec",
    "Batch",
    "CacheContext",
    "CacheKey",
    "Capability",
    "Chat",
    "Command",
    "CommandContext",
    "CommandProvider",
    "ConfigurationError",
    "Context",
    "CustomLogitProcessor",
    "Detokenizer",
    "DetokenizerContext",
    "Download",
    "EngineError",
    "KVLayout",
    "KernelContext",
    "Kernels",
    "LayerKV",
    "Loader",
    "LoaderContext",
    "LogitBatch",
    "LogitProcessor",
    "LogitProcessorContext",
    "LogitRequest",
    "Model",
    "ModelConfig",
    "ModelContext",
    "OverloadedError",
    "PageTable",
    "Phase",
    "Platform",
    "PlatformContext",
    "PlatformDefaults",
    "PlatformProvider",
    "PolicyContext",
    "PrefixCache",
    "PrefixMatch",
    "Provider",
    "Recorder",
    "RequestError",
    "RequestView",
    "Sampler",
    "SamplerContext",
    "SamplingBatch",
    "SamplingTables",
    "SchedulingPolicy",
    "SharedPrefix",
    "Source",
    "TextDelta",
    "TextRequest",
    "TextStream",
    "Tokenizer",
    "TokenizerContext",
    "WeightRequest",
    "hookimpl",
    "option",
]
