"""The contract for adapters: small changes to a model, of which each request may use one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graftwork.api.providers import Context

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from graftwork.api.hardware import Platform
    from graftwork.api.models import Model

Delta = Callable[["Tensor", "Tensor"], None]
"""Given a layer's input and its contiguous result, adds to the result in place."""


@dataclass(frozen=True, kw_only=True)
class LoraContext(Context):
    platform: Platform
    model: Model
    """Its weights are loaded. A backend sets the `delta` of those layers that it adapts."""
    max_tokens: int
    """The most in one step, padding included."""
    initial: Sequence[Any] | Mapping[str, Any] = ()
    """`lora_paths`, as the user gave it."""
    download_dir: str | None = None


@dataclass(frozen=True, kw_only=True)
class AdapterSource:
    name: str
    """What requests will call it."""
    path: str
    pinned: bool = False
    """It keeps its slot for as long as it is loaded."""


@dataclass(frozen=True)
class SlotChange:
    """News of a request that has asked for a slot."""

    request_id: str
    slot: int | None
    """None takes back the slot of a request that was passed over. It waits for another."""
    refusal: str | None = None
    """Why it can't run after all."""


@dataclass(frozen=True, kw_only=True)
class QueueView:
    is_busy: bool
    """Requests are running, so work is best done a little at a time."""
    is_passed_over: Callable[[str], bool]
    """Whether a request with a slot still waits, and not merely for its turn to come."""


class LoraBackend(ABC):
    """Keeps adapters, moves them through fixed slots on the device, and applies them.

    It is called between steps. Apart from the constructor and `restore`, nothing may block.
    """

    def __init__(self, context: LoraContext) -> None:
        self.context = context

    @property
    @abstractmethod
    def loaded(self) -> Mapping[str, str]:
        """The path of each adapter that requests can name."""

    @abstractmethod
    def load(self, source: AdapterSource) -> Callable[[], bool]:
        """Start loading. The result is polled until it is true. Both may raise `RequestError`."""

    @abstractmethod
    def unload(self, name: str) -> Callable[[], bool]:
        """Refuse the name from now on. The result is true once its last request is released."""

    @abstractmethod
    def acquire(self, request_id: str, name: str) -> str:
        """Keep the adapter until `release`, and return a hash of all that it computes.

        Raises `RequestError` for a name that isn't loaded.
        """

    @abstractmethod
    def ask_for_slot(self, request_id: str) -> None:
        """The request waits for nothing else. `advance` will answer."""

    @abstractmethod
    def advance(self, queue: QueueView) -> Sequence[SlotChange]:
        """Called before each step while requests wait for slots. None may wait for ever."""

    @abstractmethod
    def release(self, request_id: str) -> None:
        """Called once for each `acquire`. Every step that uses its slot has been launched."""

    @abstractmethod
    def select(self, slots: NDArray[np.int32]) -> bool:
        """Name the slot, or -1, for each row that the layers are given from now on.

        Returns whether deltas are applied. A step is recorded once for each answer and size, so
        all else must go into fixed device buffers here. Warm-up selects slots that are empty.
        """

    @property
    @abstractmethod
    def buffers(self) -> Sequence[Tensor]:
        """Device memory that is freed and taken back with the model's weights."""

    @abstractmethod
    def restore(self) -> None:
        """Fill `buffers` again, whose contents were lost."""

    @abstractmethod
    def close(self) -> None:
        """Stop any work in the background."""
