"""The contract for attention over the paged KV pool."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from graftwork.api.providers import Capability, Context

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

    from graftwork.api.hardware import Platform

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The shape of one layer's causal attention. Layers with equal specs share backends."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    """A token sees this many positions, its own included. None means all."""
    softcap: float | None = None
    """A scaled score `s` becomes `softcap * tanh(s / softcap)`."""
    sinks: bool = False
    """Each head's softmax takes one more logit, from `LayerKV.sinks`, whose value is zero."""
    value_dim: int | None = None
    """Latent attention: only keys are stored, and a value is its key's first so many elements."""
    first_kv_head: int | None = None
    """Where ranks split a layer: this one's first. Without it, no two are taken to share a head."""

    @property
    def out_dim(self) -> int:
        """The width of a value, and so of a head's result."""
        return self.value_dim or self.head_dim

    @property
    def needs(self) -> frozenset[Capability]:
        """What a backend must declare to be given this spec."""
        used = {
            Capability.SOFTCAP: self.softcap is not None,
            Capability.SINKS: self.sinks,
            Capability.LATENT: self.value_dim is not None,
        }
        return frozenset(capability for capability, needed in used.items() if needed)


@dataclass(frozen=True, kw_only=True)
class KVLayout:
    """How the pool stores keys and values."""

    page_size: int
    dtype: torch.dtype
    """The model's, unless the backend declares `KV_DTYPES`. Values are stored without a scale."""


@dataclass(frozen=True)
class LayerKV:
    """One layer's pool: two contiguous `[pages, page_size, kv_heads, head_dim]` tensors.

    A slot is `page * page_size + offset`. Page 0 belongs to no request and takes the writes of
    padding. Slots past a request's length may hold anything, NaN included.
    """

    keys: torch.Tensor
    values: torch.Tensor
    """In latent attention, the view `keys[..., :value_dim]`, which is not contiguous."""
    sinks: torch.Tensor | None = None
    """The layer's `[heads]` sink logits in the model's dtype, neither scaled nor capped."""


@dataclass(frozen=True)
class PageTable:
    """Each running request's pages in order: int32 `[rows, max_pages]`. Core writes both.

    Sliding layers may have a table and page numbers of their own. There, the entry for a page that
    none of the request's queries can see may name a page of zeros instead. So every position below
    a request's length is safe to read and mask, and brings in no NaN.
    """

    device: torch.Tensor
    host: NDArray[np.int32]
    """Current during `prepare`; later steps may change it before launched work has run."""


@dataclass(frozen=True)
class SharedPrefix:
    """Positions `start` to `end`, which several requests hold in the same whole pages.

    Spans nest like a tree, parents listed first. The spans of one request adjoin from position 0
    and end before its query.
    """

    start: int
    end: int
    members: NDArray[np.intp]
    """Indices into the batch."""


@dataclass(frozen=True, kw_only=True)
class AttentionBatch:
    """One phase's requests in a step, as int32 host arrays that the backend must not change."""

    rows: NDArray[np.int32]
    """When decoding, a row comes again for each of its drafts, each time one position longer."""
    query_lens: NDArray[np.int32]
    """All ones when decoding."""
    kv_lens: NDArray[np.int32]
    """The queries are the last of these positions."""
    num_padded: int
    """How many queries `attend` will get. Those past `sum(query_lens)` are padding."""
    shared: Sequence[SharedPrefix] = ()
    """Given when decoding, to backends with `SHARED_PREFIXES`. Using it is optional."""


@dataclass(frozen=True, kw_only=True)
class AttentionContext(Context):
    platform: Platform
    phase: Phase
    spec: AttentionSpec
    dtype: torch.dtype
    """That of queries and results."""
    layout: KVLayout
    page_table: PageTable
    max_requests: int
    max_tokens: int
    """The most queries in one batch, padding included."""
    deterministic: bool = False


class AttentionBackend(ABC):
    """Serves one phase of the layers that have one spec.

    The constructor raises `ConfigurationError` for a spec, layout or device that it can't serve.
    Unless the user named this backend, the platform's next preference is then tried.
    """

    wants_shared = True
    """False spares core the search for shared prefixes, where this instance wouldn't use them."""

    def __init__(self, context: AttentionContext) -> None:
        self.context = context

    @abstractmethod
    def prepare(self, batch: AttentionBatch) -> Hashable:
        """Get ready for a step, without waiting for the device, and return its variant.

        A `RECORDABLE` backend's decode `attend` is recorded once for each `num_padded` and
        variant, so all else that differs between steps must go into fixed device buffers here.
        """

    @abstractmethod
    def attend(self, queries: torch.Tensor, kv: LayerKV, out: torch.Tensor) -> None:
        """Fill `out` for one layer of the prepared batch.

        `queries` is `[num_padded, heads, head_dim]` and `out` is `[num_padded, heads, out_dim]`,
        both contiguous. The padding rows of `out` may be left as they are. The whole step's keys
        and values are already in `kv`.
        """
