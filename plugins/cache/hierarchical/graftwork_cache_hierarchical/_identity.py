"""A hash of the model, so that a stored page is read only where it would be computed the same."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256

import torch

from graftwork.api import Platform

_PIECE_BYTES = 32 << 20
_THREADS = 8


class Identity:
    """It reads every byte of the weights: paths and version labels are reused for other values."""

    def __init__(
        self,
        platform: Platform,
        weights: Mapping[str, torch.Tensor],
        settings: str,
        gather: Callable[[str], Sequence[str]] = lambda text: [text],
    ) -> None:
        self._platform = platform
        self._weights = weights
        self._settings = settings
        self._gather = gather
        self._digests: dict[str, bytes] = {}
        self.update(weights)

    def update(self, names: Collection[str]) -> None:
        pieces = {}
        with ThreadPoolExecutor(_THREADS) as threads:
            started: list[Future[bytes]] = []
            for name in names:
                flat = self._weights[name].contiguous().view(-1).view(torch.uint8)
                first = len(started)
                for start in range(0, len(flat), _PIECE_BYTES):
                    piece = self._platform.download(flat[start : start + _PIECE_BYTES]).wait()
                    started.append(threads.submit(_digest, piece.data))
                    if len(started) > _THREADS:  # This bounds the pieces in memory.
                        started[-_THREADS].result()
                pieces[name] = started[first:]
        for name, hashes in pieces.items():
            self._digests[name] = b"".join(piece.result() for piece in hashes)
        own = sha256(repr((self._settings, sorted(self._digests.items()))).encode())
        # This rank's KV also depends on the weights of the others.
        if len(parts := self._gather(own.hexdigest())) > 1:
            own.update("".join(parts).encode())
        self.value = own.digest()


def _digest(data: memoryview) -> bytes:
    return sha256(data).digest()
