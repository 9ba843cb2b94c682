"""The contract for turning a prompt's final hidden states into one vector."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from graftwork.api.models import Model
from graftwork.api.providers import Context

if TYPE_CHECKING:
    from torch import Tensor

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["identity", "tanh", "sigmoid", "relu", "gelu"]


@dataclass(frozen=True, kw_only=True)
class Dense:
    """A projection whose stored tensors are `<name>.weight` and `<name>.bias`."""

    name: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: DenseActivation = "tanh"


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """What a checkpoint asks for."""

    modes: tuple[PoolingMode, ...] = ()
    """Their results are joined end to end. Empty leaves the choice to the kind of model."""
    steps: tuple[Dense | Literal["normalize"], ...] = ("normalize",)
    """What is then done to the vector, in order."""
    max_length: int | None = None
    """The default for `context_length`."""
    prefix: str = ""
    """Put before every text."""
    lower_case: bool = False

    labels: tuple[str, ...] = ()
    """A classifier's. Its vector is one logit for each."""
    label_activation: Literal["softmax", "sigmoid", "identity"] = "softmax"
    """From those logits to the labels' probabilities."""
    pair_activation: Literal["identity", "sigmoid", "tanh"] = "identity"
    """From those logits to a pair's score."""
    pad_token_id: int | None = None
    """A causal classifier reads the last token that is not this one."""


@dataclass(frozen=True, kw_only=True)
class PoolerContext(Context):
    model: Model
    """Its weights are yet to be loaded. Layers that are built with its context load with them."""
    config: PoolingConfig
    """`modes`, `steps` and the head for `labels` are the pooler's to apply. Core does the rest."""
    bidirectional: bool = False
    """Whether each token sees the whole prompt, and not just what precedes it."""


@dataclass(frozen=True, kw_only=True)
class PromptChunks:
    """The next tokens of several prompts, end to end. No chunk is empty."""

    hidden: Tensor
    """`[tokens, hidden_size]`, in the model's dtype. Read-only."""
    positions: Tensor
    """int64 `[tokens]`: each one's place in its prompt, from 0."""
    offsets: Tensor
    """int64 `[chunks + 1]`: where each chunk starts, and where the last one ends."""
    is_first: Tensor
    """bool `[chunks, 1]`: whether it starts its prompt."""
    earlier: Tensor
    """What `fold` gave for each one's last chunk. For a first one it may hold anything, NaN too."""


class Pooler(ABC):
    """Keeps nothing of any prompt, and never waits for the device.

    Every rank builds one, and those of the last stage use it. A dry run builds it on `meta`.
    """

    size: int
    """That of a vector. With `labels`, it is their number."""
    state_size: int
    reads_last_token_only = False
    """True lets a cached prefix be skipped, so `earlier` must then count for nothing."""
    normalizes = False
    """Whether vectors have unit length. They then keep it when `dimensions` shortens them."""

    def __init__(self, context: PoolerContext) -> None:
        self.context = context

    @abstractmethod
    def fold(self, chunks: PromptChunks) -> Tensor:
        """All that matters of each prompt so far, as float32 `[chunks, state_size]`."""

    @abstractmethod
    def finish(self, states: Tensor, lengths: Tensor) -> Tensor:
        """float32 `[prompts, size]`, from whole prompts' states and float32 `[prompts, 1]`."""
