"""Counters and histograms as plain numbers.

The client library's own can't take many observations at once, and are summed across processes only
under an environment variable that would change every other user of it.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

Labels = tuple[str, ...]
Row = tuple[str, Sequence[str], list[float]]
"""A metric's name, its label values, and a total: after the count in each bucket, if it has any."""


class Tally:
    def __init__(self, edges: Mapping[str, Sequence[float]]) -> None:
        self._edges = edges
        self._lock = threading.Lock()
        self._series: dict[tuple[str, Labels], list[float]] = {}

    def count(self, name: str, labels: Labels, amount: int) -> None:
        with self._lock:
            self._series.setdefault((name, labels), [0])[0] += amount

    def observe(self, name: str, labels: Labels, value: float, times: int = 1) -> None:
        edges = self._edges[name]
        with self._lock:
            if not (numbers := self._series.get((name, labels))):
                numbers = self._series[name, labels] = [0] * (len(edges) + 2)
            numbers[bisect_left(edges, value)] += times
            numbers[-1] += value * times

    def rows(self) -> list[Row]:
        with self._lock:
            return [(*key, numbers.copy()) for key, numbers in self._series.items()]


def summed(rows: Iterable[Row]) -> dict[str, dict[Labels, list[float]]]:
    """By name, then by label values."""
    metrics: dict[str, dict[Labels, list[float]]] = {}
    for name, labels, numbers in rows:
        series = metrics.setdefault(name, {})
        earlier = series.get(tuple(labels)) or [0] * len(numbers)
        series[tuple(labels)] = [a + b for a, b in zip(earlier, numbers, strict=True)]
    return metrics
