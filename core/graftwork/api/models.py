"""The contract for a model architecture. `graftwork.layers` has the blocks to build one from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from graftwork.api.distributed import Stage
from graftwork.api.errors import ConfigurationError
from graftwork.api.providers import Context

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from graftwork.api.attention import AttentionSpec, LayerKV
    from graftwork.api.distributed import Ranks
    from graftwork.api.exchange import ExpertGroup
    from graftwork.api.kernels import Kernels
    from graftwork.api.loading import ModelConfig
    from graftwork.api.media import ImageEncoder
    from graftwork.api.quantization import Quantization
    from graftwork.api.recurrence import Recur, RecurrentSpec


@dataclass(frozen=True)
class Conversion:
    """How a stored tensor becomes one or more of the model's weights."""

    shape: Sequence[int]
    """That of the stored tensor."""
    names: Sequence[str]
    """Keys of `ModelContext.weights`."""
    convert: Callable[..., Sequence[Tensor]]
    """Gives the values for `names`, and leaves its arguments unchanged."""
    together: Sequence[str] = ()
    """If `convert` takes several stored tensors: their names. Each has a conversion like this."""
    any_length: bool = False
    """The stored tensor has one dimension, whose length may differ from one update to the next."""

    def fits(self, shape: Sequence[int]) -> bool:
        """Internal."""
        return len(shape) == 1 if self.any_length else tuple(shape) == tuple(self.shape)

    def apply(self, *stored: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Internal."""
        return zip(self.names, self.convert(*stored), strict=True)


@dataclass(frozen=True, kw_only=True)
class ModelContext(Context):
    config: ModelConfig
    context_length: int
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    is_embedding: bool = False
    """The final hidden states are pooled, and `logits` is never called."""
    quantization: Quantization | None = None
    ranks: Ranks | None = None
    """Set if its layers are split over several. Only a model with `SHARDING` gets any."""
    expert_group: ExpertGroup | None = None
    """Internal. The layers go by it, so that a model need not."""
    stage: Stage = field(default_factory=Stage)
    """Only a model with `STAGES` is asked to be one of several."""
    lends_vocabulary: bool = False
    """A `DraftHead` may borrow the embedding and the head, so both are held whole, in any stage."""
    least: Callable[[Sequence[int]], list[int]] = list
    """The smallest that any process with a part of the model gives for each. Never in a step."""
    takes_images: bool = True
    """If false, a model with a vision tower leaves it out, and skips its weights."""
    offload: Callable[[Sequence[int], torch.dtype], Tensor | None] | None = None
    """Internal. Gives host memory for `empty_matrix`, while `cpu_offload_gb` lasts."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    """Filled in by the layers: the tensor or view into which each checkpoint name is copied."""
    packed: set[str] = field(default_factory=set)
    """Internal. The keys of `weights` that are instead parts of a `Packed`."""
    attention_layers: list[AttentionSpec] = field(default_factory=list)
    """Filled in by the layers: one entry for each that needs KV."""
    recurrent_layers: list[RecurrentSpec] = field(default_factory=list)
    """Filled in by the layers: one entry for each that calls `Batch.recur`."""
    adaptable: list[object] = field(default_factory=list)
    """Filled in by the layers: those that can take a `delta`, and all blocks."""
    conversions: dict[str, Conversion] = field(default_factory=dict)
    """Filled in by the layers: the checkpoint names that take more than a copy.

    One that is also in `weights` must have that weight's shape, or that of which it is a share.
    """
    elsewhere: set[str] = field(default_factory=set)
    """Filled in by the layers and the model: the modules that only other ranks hold."""

    def is_elsewhere(self, name: str) -> bool:
        """Whether a weight or a module is one of those, or lies within one."""
        while name and name not in self.elsewhere:
            name = name.rpartition(".")[0]
        return bool(name)

    def empty_matrix(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory for a large weight of a layer, which the user may want kept off the device."""
        import torch

        on_host = self.offload(shape, dtype) if self.offload else None
        return torch.empty(*shape, dtype=dtype, device=self.device) if on_host is None else on_host

    def conversion(self, name: str) -> Conversion | None:
        """How the tensor of this name is loaded, or None if the model has no place for it."""
        if name in self.conversions or name not in self.weights:
            return self.conversions.get(name)
        return Conversion(self.weights[name].shape, [name], lambda stored: [stored])


class Attend(Protocol):
    def __call__(self, layer: int, queries: Tensor, sinks: Tensor | None = None, /) -> Tensor:
        """Attention for a layer whose KV is written. The result is valid until the next call.

        Takes `[tokens, heads, head_dim]` and returns `[tokens, heads, out_dim]`. A layer whose spec
        has `sinks` passes that weight.
        """


@dataclass(frozen=True, kw_only=True)
class WholePrompts:
    """A step of a `BIDIRECTIONAL` model, which has whole prompts, no padding and no KV."""

    token_types: Tensor
    """int32 `[tokens]`: which text of a pair each token belongs to."""
    attend: Callable[[Tensor], Tensor]
    """Attention in each prompt, from `[tokens, 3, heads, dim]` to `[tokens, heads, dim]`."""


@dataclass(frozen=True)
class ImageEmbeddings:
    """What replaces the embeddings of those tokens of a step that are part of an image."""

    values: Tensor
    """`[tokens, width]`. The rows of other tokens may hold anything."""
    mask: Tensor
    """bool `[tokens, 1]`."""

    def over(self, embeddings: Tensor) -> Tensor:
        return self.values.where(self.mask, embeddings)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One step's tokens, of all its requests end to end, perhaps followed by padding."""

    token_ids: Tensor
    """int32 `[tokens]`, as are `positions` and each of `slots`."""
    positions: Tensor
    slots: Sequence[Tensor]
    """For each layer, where each token's keys and values go in that layer's `kv`."""
    kv: Sequence[LayerKV]
    """Indexed like `ModelContext.attention_layers`."""
    attend: Attend
    whole_prompts: WholePrompts | None = None
    images: ImageEmbeddings | None = None
    """For a model with an `image_encoder`, in every step that reads a prompt."""
    coordinates: Tensor | None = None
    """int64 `[tokens, axes]`, if the `image_encoder` has axes. Each is at most the position."""
    recur: Recur | None = None
    tap: Callable[[int, Tensor], None] | None = None
    """A model with `num_tappable` calls it with each layer's index and input."""
    features: Tensor | None = None
    """For a `DraftHead`: `[tokens, hidden_size]`, which it may overwrite."""
    carried: Tensor | None = None
    """For a stage after the first: what the one before returned, which it may overwrite."""
    wanted: Tensor | None = None
    """int64 indices, perhaps repeated. If given, the other tokens' final states are never read."""


class Model(ABC):
    """The constructor allocates the weights, and raises `ConfigurationError` for a bad config.

    `forward` and `logits` may be recorded and replayed: they must not wait for the device, and may
    branch on shapes but not on values.
    """

    recordable = True
    """False lifts those two rules, and every step then runs unrecorded."""
    hidden_size: int
    """The width of what `forward` returns. A model with `POOLING` or `STAGES` sets it."""
    num_tappable = 0
    """How many layers it shows to `Batch.tap`, in all its stages."""
    image_encoder: ImageEncoder | None = None
    """Set by a model that takes images. A `MediaProcessor` must handle its architecture."""

    def __init__(self, context: ModelContext) -> None:
        self.context = context

    @property
    def recurrent(self) -> bool:
        """Whether it has state that only moves on: no prefix is reused, and no token taken back."""
        return bool(self.context.recurrent_layers)

    def weight_name(self, stored_name: str) -> str | None:
        """A stored tensor's key in the context's `weights` or `conversions`. None skips it."""
        return stored_name

    def classifier(self, num_labels: int) -> Callable[[Tensor], Tensor]:
        """Allocate the head that maps pooled `[rows, hidden]` states to `[rows, num_labels]`."""
        raise ConfigurationError(f"{type(self).__name__} has no head for classification.")

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Write every layer's KV, and return the final hidden states, `[tokens, hidden]`.

        A stage before the last returns the input of the next, and is never asked for `logits`.
        """

    @abstractmethod
    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Fill the float32 `[rows, vocab]` tensor `out` from some of the final hidden states."""
