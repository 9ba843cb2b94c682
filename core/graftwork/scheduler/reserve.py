"""How much KV admission holds back for output that has yet to be generated."""

from collections.abc import Iterable

from graftwork.scheduler.request import Request

_MAX_COUNTED_TOKENS = 4096
_START = 0.7
_FLOOR = 0.14
_DECAY_STEPS = 600


class OutputReserve:
    """Few requests reach their limit, so the share shrinks until a retraction shows it too low."""

    def __init__(self, conservativeness: float, page_size: int) -> None:
        self._initial = self._share = min(1.0, _START * conservativeness)
        self._page_size = page_size

    def pages(self, requests: Iterable[Request]) -> float:
        tokens = sum(min(r.max_length - len(r.token_ids), _MAX_COUNTED_TOKENS) for r in requests)
        return tokens * self._share / self._page_size

    def decay(self) -> None:
        floor = self._initial * _FLOOR
        self._share = max(floor, self._share - (self._initial - floor) / _DECAY_STEPS)

    def reset(self) -> None:
        self._share = self._initial
