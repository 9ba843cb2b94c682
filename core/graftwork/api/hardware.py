"""The contract for a kind of hardware.

Device work runs in the order that it was launched, perhaps long after the launching call has
returned. Only `Download.wait` and `synchronize` wait for it. Side work has an order of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from graftwork.api.errors import ConfigurationError
from graftwork.api.providers import Context

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class PlatformContext(Context):
    memory_fraction: float | None = None
    """The share of the device's memory for weights and KV, if the user set one."""
    cache_dir: Path | None = None
    """An existing directory for all compiled kernels, if the user set one."""
    device_index: int = 0
    """The device to use, among the visible ones of its kind."""
    all_device_indices: Sequence[int] = (0,)
    """That of each of the engine's processes on this machine, this one included.

    Raise `ConfigurationError` if any is absent. Processes that end up on one device share it out.
    """


@dataclass(frozen=True, kw_only=True)
class PlatformDefaults:
    """Values for the options that the user left unset."""

    page_size: int = 16
    chunked_prefill_size: int = 2048
    max_running_requests: int = 256


class Download(ABC):
    """A copy to the host that has been launched."""

    @abstractmethod
    def wait(self) -> NDArray[Any]:
        """Block until the copy, and no later work, is done. The caller owns the result."""


class SideWork(ABC):
    """What one call of `Platform.launch_beside` has launched."""

    @abstractmethod
    def is_done(self) -> bool:
        """Whether it has run, and so all earlier side work too. It ends without being joined."""

    @abstractmethod
    def join(self) -> None:
        """Work that is launched from now on waits for it. The host does not."""


class _InLine(SideWork):
    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    def is_done(self) -> bool:
        self._platform.synchronize()
        return True

    def join(self) -> None:
        """It is in the one queue already."""


class Recorder(ABC):
    """Records a step's device work once, so that it can be replayed without its Python."""

    decode_sizes: Sequence[int] = ()
    """Request counts, ascending, to which steps that only decode are padded."""
    mixed_sizes: Sequence[int] = ()
    """Token counts, ascending, to which other steps are padded. Larger steps run unrecorded."""
    on_demand = False
    """Record each size when a step first has it, and not all of them at start-up."""

    @abstractmethod
    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        """Return a function that repeats the device work of `step` on the same buffers.

        `step` has just been run. Recording must not do its work again, since that may advance a
        state. Each replay returns the same result object with new contents, valid until any
        recording is next replayed. A recorder that can't record `step` returns it unchanged.
        """

    @abstractmethod
    def interrupt(self, work: Callable[[], None]) -> None:
        """Called from inside `record`: have each replay call `work` at this point."""


class Platform(ABC):
    """One device. It is built and used on the step loop's thread alone."""

    device: torch.device
    defaults: PlatformDefaults = PlatformDefaults()
    recorder: Recorder | None = None
    collectives: str = "gloo"
    """The backend of `torch.distributed` for ranks that each have a device of their own."""

    def __init__(self, context: PlatformContext) -> None:
        self.context = context

    def activate(self) -> AbstractContextManager[object]:
        """Surrounds all device work. Leaving it gives back what the platform holds."""
        return nullcontext()

    def allows_host_work(self) -> bool:
        """Whether the step under way may wait for the device, and follow what the host knows.

        Ask in each step that would. A platform that says yes runs that step unrecorded.
        """
        return self.recorder is None

    @abstractmethod
    def choose_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        """What `dtype=auto` means for a checkpoint stored as `stored`."""

    def settle_weights(self, weights: Iterable[torch.Tensor]) -> None:  # noqa: B027
        """They are loaded, and every step will read them. Their addresses must not change."""

    @abstractmethod
    def kv_budget(self, rehearse: Callable[[], None]) -> int:
        """Bytes for the KV pool, asked once the weights are loaded.

        `rehearse` runs the most demanding step that the engine will ever plan, for platforms
        that measure its memory.
        """

    @abstractmethod
    def upload(self, array: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        """Launch a copy of `array`, as it is now, to `into` (same shape) or to a new tensor."""

    @abstractmethod
    def download(self, tensor: torch.Tensor) -> Download:
        """Launch a copy of `tensor`, as earlier work leaves it, to the host."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all launched work, side work too. Raises if the device can no longer be used."""

    def allocate_on_host(self, size: int) -> torch.Tensor:
        """A uint8 tensor on `device` whose bytes are in the host's memory, for `cpu_offload_gb`.

        Every op takes it like any other, recorded or not. Its storage need not be resizable.
        """
        raise NotImplementedError(f"{type(self).__name__} can't keep weights on the host.")

    def allocate_pinned(self, size: int) -> NDArray[Any]:
        """Host bytes. As `torch.from_numpy`, they take part in `copy_(..., non_blocking=True)`.

        If they can't be had, raise `ConfigurationError` with a phrase that says why.
        """
        import numpy as np
        import psutil

        if size > (available := psutil.virtual_memory().available):
            raise ConfigurationError(f"only {available / 1e9:.1f} GB is available")
        return np.empty(size, np.uint8)

    def launch_beside(self, work: Callable[[], None]) -> SideWork:
        """Call `work`, whose ops and uploads may run beside steps, after earlier side work.

        They wait for no step, so they may touch only what no launched step writes or needs.
        """
        work()
        return _InLine(self)

    def process_group(self, store: Any, rank: int, size: int) -> Any:
        """Join the other ranks in a group of `collectives`, leaving torch's default group alone."""
        import torch

        backend = getattr(torch.distributed, f"ProcessGroup{self.collectives.upper()}", None)
        if backend is None:
            raise ConfigurationError(
                f"Several ranks need {self.collectives}, which this build of torch lacks."
            )
        return backend(store, rank, size)

    def trim_memory(self) -> None:  # noqa: B027
        """Hand the memory of freed tensors back, so that other processes can use it.

        The device is idle, and every recording has been dropped. New ones may be made later.
        """
