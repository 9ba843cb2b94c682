import os

import pytest

from graftwork import testing
from graftwork.api import StorageContext
from tests.support.deferred import Deferred
from tests.support.processes import free_port
from tests.support.tiers import redis_server


class TestFiles(testing.StorageContract):
    provider = "file"

    @pytest.fixture
    def settings(self, tmp_path):
        return {"path": str(tmp_path / "kv pages")}

    def test_the_cap_drops_the_pages_least_recently_wanted_and_no_other_file(self, tmp_path):
        storage = self.build(StorageContext(settings={"path": str(tmp_path), "max_size_gb": 1e-5}))
        keys = [f"{number:064x}" for number in range(30)]
        (tmp_path / "00").mkdir()
        (notes := tmp_path / "00" / "notes.kv").write_bytes(bytes(50_000))
        for age, key in enumerate(keys):
            storage.write(key, bytes(1000))
            os.utime(tmp_path / "00" / f"{key}.kv", (age, age))
            assert storage.count(keys[:1]) == 1
            assert len(list(tmp_path.glob("*/0*.kv"))) <= 10
        assert (storage.count(keys[1:]), storage.count(keys[-8:])) == (0, 8)
        storage.clear()
        assert list(tmp_path.glob("*/*")) == [notes]


class TestRedis(testing.StorageContract):
    provider = "redis"

    @pytest.fixture
    def settings(self, tmp_path):
        with redis_server(tmp_path, free_port()) as url:
            yield {"url": url, "timeout_seconds": 60}


class TestHierarchical(testing.TierContract):
    provider = "hierarchical"
    plugins = (Deferred(),)
    device = "deferred"


class TestWriteBackByLayer(TestHierarchical):
    options = {"hicache_write_policy": "write_back", "hicache_mem_layout": "layer_first"}


class TestSelectiveAndDirect(TestHierarchical):
    options = {"hicache_write_policy": "write_through_selective", "hicache_io_backend": "direct"}


class TestDirectByLayer(TestHierarchical):
    options = {"hicache_io_backend": "direct", "hicache_mem_layout": "layer_first"}
