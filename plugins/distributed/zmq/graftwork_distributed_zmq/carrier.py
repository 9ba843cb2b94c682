"""What another library must do to carry the bytes in ZeroMQ's place."""

from abc import ABC, abstractmethod


class Carrier(ABC):
    """It has registered the context's buffer. All but `close` are called on one thread."""

    address: bytes
    """What a decode server's carrier needs to read this buffer."""

    @abstractmethod
    async def read(self, address: bytes, source: int, target: int, size: int) -> None:
        """Copy from an offset in another's buffer to one in this, or raise `OSError`.

        It is not cancelled before `close`, and nothing may be written once it has ended.
        """

    def forget(self, address: bytes) -> None:  # noqa: B027
        """A link to that server is lost. It may yet be read again, over a new one."""

    @abstractmethod
    def close(self) -> None: ...
