"""The records that hooks return, and what every provider is built with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Any, NoReturn

API_VERSION = 1


class Capability(StrEnum):
    """What a provider may declare. Core turns off a default that needs a missing one."""

    OVERLAP = "overlap"
    """Platform: launched work runs while the host goes on."""
    MIXED_BATCHES = "mixed_batches"
    """Platform: prompt chunks and decoding requests may share a step."""
    HOST_MEMORY = "host_memory"
    """Platform: has `allocate_on_host`."""
    RECORDABLE = "recordable"
    """Attention and samplers: the device work can be recorded once and replayed."""
    SHARED_PREFIXES = "shared_prefixes"
    """Attention: makes use of `AttentionBatch.shared`."""
    SOFTCAP = "softcap"
    """Attention: honours `AttentionSpec.softcap`."""
    SINKS = "sinks"
    """Attention: honours `AttentionSpec.sinks`."""
    LATENT = "latent"
    """Attention: honours `AttentionSpec.value_dim`."""
    KV_DTYPES = "kv_dtypes"
    """Attention and kernels: the KV pool may have another type than the model, such as FP8."""
    DETERMINISTIC = "deterministic"
    """Attention, kernels and samplers: on request, a token's result ignores its batch.

    Models: the same holds whenever it does for their kernels and attention.
    """
    POOLING = "pooling"
    """Models: honours `ModelContext.is_embedding`, and sets `hidden_size`."""
    BIDIRECTIONAL = "bidirectional"
    """Models with `POOLING`: attends through `Batch.whole_prompts`, and never generates."""
    QUANTIZATION = "quantization"
    """Models: has its matrices from `graftwork.layers`, and can be built on the meta device."""
    ADAPTERS = "adapters"
    """Models: calls its layers or runs them in blocks, unless they aren't `adaptable`."""
    SHARDING = "sharding"
    """Models: gives its layers the shares from `split` and `split_heads`."""
    STAGES = "stages"
    """Models: builds only the layers from `split_layers`, and sets `hidden_size`."""
    DRAFT_HEAD = "draft_head"
    """Proposer: loads a `DraftHead`, for which the leader of several ranks has to prepare."""
    WHITESPACE_PATTERNS = "whitespace_patterns"
    """Grammar: honours `GrammarContext.whitespace_pattern`."""
    TAG_FORMATS = "tag_formats"
    """Grammar: takes a `structural_tag` that has a `format`."""
    ROLLBACK = "rollback"
    """Grammar: its matchers have `rollback`."""
    PRIORITIES = "priorities"
    """Policy: offers requests of a higher `urgency` first."""
    BOOTSTRAP_ROOMS = "bootstrap_rooms"
    """Balancer: goes by `Arrival.bootstrap_room`."""
    ALONE = "alone"
    """Transfer: has no other server, so requests need not say where they meet."""


@dataclass(frozen=True)
class Provider:
    """A named part that a plugin offers. Making the record must import nothing heavy."""

    name: str
    target: str | Callable[[Any], Any]
    """The class, or `"module:Class"`. It is called with its kind's context."""
    _: KW_ONLY
    summary: str = ""
    """One line, for `graftwork plugins`."""
    aliases: Sequence[str] = ()
    options: type | None = None
    """A dataclass of `option` fields. An instance arrives as `context.options`."""
    selected_by: str | None = None
    """One of its options, or a property of their class. When true, it names this provider."""
    check: Callable[[], str | None] | None = None
    """Returns why it can't run on this machine, or None if it can. Must be cheap."""
    handles: Callable[[str], bool] | None = None
    """Whether it is made for an architecture (models, media), a path (loaders, tokenizers), a
    `quant_method` or a chat template (parsers). If so, it is chosen without being named."""
    capabilities: Collection[str] = ()
    """Members of `Capability`. One that wraps another declares them for itself."""
    api_version: int = 1
    """The least `API_VERSION` that it needs. An older release lists it as unusable."""

    def __post_init__(self) -> None:
        for name in ("aliases", "capabilities"):
            if isinstance(value := getattr(self, name), str):
                raise TypeError(f"give {name} as a list, such as [{str(value)!r}]")
        if not isinstance(self.api_version, int):
            raise TypeError(f"give api_version as a number, such as {API_VERSION}")
        unknown = set(self.capabilities).difference(Capability)
        if unknown and self.api_version <= API_VERSION:
            raise TypeError(f"there is no capability {min(unknown)!r}. Use members of Capability")


@dataclass(frozen=True, kw_only=True)
class PlatformProvider(Provider):
    """A kind of hardware. Unless `device` names one, a usable accelerator is chosen first."""

    accelerator: bool = True
    prefers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Provider names, best first, by kind as `graftwork plugins` prints it.

    `prefill_attention` and `decode_attention` take precedence over `attention`.
    """


def _no_registry(name: str) -> NoReturn:
    raise LookupError(f"Can't build {name!r}: this context was made without a registry.")


@dataclass(frozen=True, kw_only=True)
class Context:
    """The one argument of a provider's constructor. Each kind adds its own fields."""

    options: Any = None
    build: Callable[[str], Any] = _no_registry
    """Builds another provider of the same kind by name, so that this one can wrap it."""
