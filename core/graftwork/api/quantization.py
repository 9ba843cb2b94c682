"""The contract for a quantization format: from its stored tensors to `Packed` weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from graftwork.api.providers import Context

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from graftwork.api.loading import StoredTensor
    from graftwork.api.packed import Packed, Packing


@dataclass(frozen=True, kw_only=True)
class QuantizationContext(Context):
    device: torch.device
    dtype: torch.dtype
    settings: Mapping[str, Any] = field(default_factory=dict)
    """`ModelConfig.quantization`. If it is empty, the user named this provider."""
    stored: Mapping[str, StoredTensor] = field(default_factory=dict)
    """A quantized checkpoint's tensors, by the model's names. Empty if all weights come plain."""


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A weight that could be quantized."""

    name: str
    """The one under which it would be stored plain, such as `model.layers.0.mlp.up_proj.weight`."""
    shape: tuple[int, ...]
    """`[rows, inputs]`, or `[experts, rows, inputs]`."""
    role: Literal["projection", "vocabulary", "plain"] = "projection"
    """Only a projection should be packed on load. A `plain` one is unpacked if it comes packed."""
    transposed: bool = False
    """Stored plain, it would have its last two dimensions swapped."""

    @property
    def plain_shape(self) -> tuple[int, ...]:
        """That in which it would be stored plain."""
        *stack, rows, inputs = self.shape
        return (*stack, inputs, rows) if self.transposed else self.shape


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How one matrix is made."""

    stored: Mapping[str, Sequence[int]]
    """The names and shapes of the tensors that `convert` takes, in order."""
    convert: Callable[..., Packed | Tensor]
    """Gives the matrix, on any device, and leaves its arguments unchanged."""
    packing: Packing | None
    """That of the result. None means a plain tensor."""
    any_length: Collection[str] = ()
    """Those of `stored` that hold text, and so may have another length in a weight update."""


class Quantization(ABC):
    """What it can't read correctly raises `ConfigurationError`, naming the setting or tensor."""

    takes_adapters: bool = True
    """Turn it off, by the settings alone, if channels are scaled otherwise than when plain."""

    def __init__(self, context: QuantizationContext) -> None:
        self.context = context

    @abstractmethod
    def recipe(self, matrix: Matrix) -> Recipe | None:
        """None loads it as an ordinary tensor.

        Experts are offered both one at a time and stacked, since checkpoints hold them either way.
        """

    def skips(self, name: str) -> bool:
        """Whether a stored tensor belongs to the format although no recipe needs it."""
        return False
