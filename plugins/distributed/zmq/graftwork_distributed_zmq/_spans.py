"""Shares the buffer out in contiguous spans, first come first served."""

import asyncio
from bisect import insort

_ALIGNMENT = 8


class Lease:
    def __init__(self, size: int) -> None:
        self.size = size
        self.offset: int | None = None
        self._granted = asyncio.Event()

    async def wait(self) -> int:
        await self._granted.wait()
        assert self.offset is not None
        return self.offset

    def grant(self, offset: int) -> None:
        self.offset = offset
        self._granted.set()


class Spans:
    """Nobody overtakes, and every span is given back in time, so the largest gets its turn."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken: list[tuple[int, int]] = []
        """The start and end of each, in order."""
        self._waiting: dict[Lease, None] = {}

    def lease(self, size: int) -> Lease:
        lease = Lease(size)
        if size:
            self._waiting[lease] = None
            self._grant()
        else:
            lease.grant(0)
        return lease

    def end(self, lease: Lease) -> None:
        """Call it once, whether or not the lease has been granted."""
        if lease.offset is None:
            del self._waiting[lease]
        elif lease.size:
            self._taken.remove((lease.offset, lease.offset + lease.size))
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            lease = next(iter(self._waiting))
            if (offset := self._find(lease.size)) is None:
                return
            del self._waiting[lease]
            insort(self._taken, (offset, offset + lease.size))
            lease.grant(offset)

    def _find(self, size: int) -> int | None:
        offset = 0
        for start, end in self._taken:
            if offset + size <= start:
                break
            offset = end + -end % _ALIGNMENT
        return offset if offset + size <= self._size else None
