"""The contract for receiving a trainer's weights. Core checks them and writes them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graftwork.api.providers import Context

if TYPE_CHECKING:
    import torch

    from graftwork.api.hardware import Platform


@dataclass(frozen=True, kw_only=True)
class TrainerGroupContext(Context):
    platform: Platform
    name: str
    """Like `host` and `port`, where the trainer is, it comes from the user."""
    host: str
    port: int
    rank: int
    """The trainer is rank 0 of `size`. Each of an engine's processes with weights is another."""
    size: int
    timeout: float
    """Seconds to wait for the trainer. A call that outlasts twice this may trip the watchdog."""


@dataclass(frozen=True, kw_only=True)
class SentTensor:
    """As the user has announced it, unchecked."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class TrainerGroup(ABC):
    """The constructor joins the group, or raises `RequestError`. No step runs during a call."""

    def __init__(self, context: TrainerGroupContext) -> None:
        self.context = context

    @abstractmethod
    def receive(self, bucket: Sequence[SentTensor]) -> Sequence[torch.Tensor]:
        """Wait for all of them, and return them whole, in order, on the host or the device.

        Core owns the result, and calls `abort` after any exception.
        """

    @abstractmethod
    def close(self) -> None:
        """Leave, as the trainer does. Nothing is called after it."""

    def abort(self) -> None:
        """Takes the place of `close` if the trainer may be gone, so it must not wait."""
        self.close()
