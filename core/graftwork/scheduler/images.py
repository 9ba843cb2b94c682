"""Makes a prompt's images part of its key in the prefix cache."""

from collections import OrderedDict
from collections.abc import Callable

_REMEMBERED = 2**16
_LOWEST = -(2**31)


class ImageIds:
    """Gives each content hash a negative id, which the key holds for the image's first token.

    A page may hold just that one token of the image, and 32 bits of the hash could collide. No id
    is given twice while the cache may hold it, so forgetting a hash only loses hits.
    """

    def __init__(self, clear_cache: Callable[[], None]) -> None:
        self._clear_cache = clear_cache
        self._ids: OrderedDict[bytes, int] = OrderedDict()
        self._last = 0

    def of(self, digest: bytes) -> int:
        if digest not in self._ids:
            if self._last == _LOWEST:
                self._clear_cache()
                self._ids.clear()
                self._last = 0
            self._last = self._ids[digest] = self._last - 1
            if len(self._ids) > _REMEMBERED:
                self._ids.popitem(last=False)
        self._ids.move_to_end(digest)
        return self._ids[digest]
