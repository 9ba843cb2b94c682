"""The suites for a `PageStorage` and a `CacheTier`."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256
from typing import Any

import numpy as np
import pytest
import torch

from graftwork.api import (
    CacheTier,
    ConfigurationError,
    PageStorage,
    Platform,
    StorageContext,
    TierContext,
)
from graftwork.testing.base import Contract

_NAMES = [sha256(bytes([number])).digest() for number in range(4)]
_KEYS = [name.hex() for name in _NAMES]


class StorageContract(Contract):
    """Override the fixture `settings`, with those of a storage that may be cleared."""

    kind = "storage"

    @pytest.fixture
    def settings(self) -> Mapping[str, Any]:
        """As in `StorageContext`."""
        return {}

    @pytest.fixture
    def storage(self, settings: Mapping[str, Any]) -> Iterator[PageStorage]:
        """A new one, which is closed after the test."""
        with closing(self.build(StorageContext(settings=settings))) as storage:
            storage.clear()
            yield storage

    def test_a_value_is_read_as_last_written(self, storage: PageStorage) -> None:
        assert storage.read(_KEYS[0]) is None
        for value in (bytes(range(256)) * 9000, b"\r\n\0"):
            storage.write(_KEYS[0], value)
            assert storage.read(_KEYS[0]) == value

    def test_a_count_stops_at_the_first_gap(self, storage: PageStorage) -> None:
        for key in (_KEYS[0], _KEYS[1], _KEYS[3]):
            storage.write(key, b"page")
        assert [storage.count(_KEYS[start:]) for start in range(5)] == [2, 1, 0, 1, 0]

    def test_servers_share_it(self, storage: PageStorage, settings: Mapping[str, Any]) -> None:
        storage.write(_KEYS[0], b"page")
        with closing(self.build(StorageContext(settings=settings))) as other:
            assert other.read(_KEYS[0]) == b"page"
            other.clear()
        assert storage.read(_KEYS[0]) is None

    def test_no_reader_sees_part_of_a_write(self, storage: PageStorage) -> None:
        values = [bytes([number]) * 200_000 for number in range(4)]

        def write_and_read(value: bytes) -> bool:
            storage.write(_KEYS[0], value)
            return storage.read(_KEYS[0]) in values

        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(write_and_read, values * 20))

    def test_an_unknown_setting_is_refused(self, settings: Mapping[str, Any]) -> None:
        with pytest.raises(ConfigurationError, match="no_such_setting"):
            self.build(StorageContext(settings={**settings, "no_such_setting": 1}))


class TierContract(Contract):
    """With its `options`, the tier must keep four pages that were used twice."""

    kind = "tier"

    @pytest.fixture
    def tier(self, platform: Platform) -> Iterator[CacheTier]:
        """A new one, over small pools."""
        rng = np.random.default_rng(0)
        shapes = [(9, 4, 2, 8), (9, 4, 1, 6)]
        context = TierContext(
            platform=platform,
            page_size=4,
            pools=[platform.upload(rng.random(shape, np.float32)) for shape in shapes],
            weights={},
            settings="",
            build_storage=lambda name, context: self.engine_setup.build(
                self.engine_setup.lookup("storage", name), context
            ),
        )
        tier: CacheTier = self.build(context)
        platform.synchronize()
        with closing(tier.mover):
            yield tier

    def test_pages_come_back_though_overwritten_at_once(self, tier: CacheTier) -> None:
        before = self._read(tier, [2, 3, 7, 5])
        self._use_and_evict(tier, [2, 3, 7, 5])
        assert sum(tier.index.extend(_NAMES, [7, 8, 1, 4, 6]).values()) == 4
        self._exchange(tier)
        for found, expected in zip(self._read(tier, [7, 8, 1, 4]), before, strict=True):
            np.testing.assert_array_equal(found, expected)

    def test_a_hit_stops_at_the_first_gap(self, tier: CacheTier) -> None:
        self._use_and_evict(tier, [1, 2, 3, 4])
        assert sum(tier.index.extend([_NAMES[0], bytes(32), _NAMES[2]], [5, 6, 7]).values()) == 1

    def test_it_comes_to_rest_and_is_empty_after_a_clear(self, tier: CacheTier) -> None:
        self._use_and_evict(tier, [1, 2, 3, 4])
        tier.index.clear()
        deadline = time.monotonic() + 30
        while tier.index.is_busy:
            assert time.monotonic() < deadline
            self._exchange(tier)
        assert not sum(tier.index.extend(_NAMES, [5, 6, 7, 8]).values())

    def _use_and_evict(self, tier: CacheTier, pages: list[int]) -> None:
        for _ in range(2):
            tier.index.committed(_NAMES, dict(zip(_NAMES, pages, strict=True)))
            self._exchange(tier)
        tier.index.evicted(pages)
        self._exchange(tier)
        for pool in tier.context.pools:
            for page in pages:
                pool[page].fill_(torch.nan)
        self._read(tier, pages)  # As a step's result is awaited before its pages are free.

    def _exchange(self, tier: CacheTier) -> None:
        if tier.index.is_busy:
            tier.index.absorb(tier.mover.run(tier.index.take_orders()))

    def _read(self, tier: CacheTier, pages: list[int]) -> list[Any]:
        return [tier.context.platform.download(pool).wait()[pages] for pool in tier.context.pools]
