from graftwork.testing.cache import CacheContract


class TestRadixLru(CacheContract):
    provider = "radix"


class TestRadixLfu(CacheContract):
    provider = "radix"
    options = {"radix_eviction_policy": "lfu"}


class TestNone(CacheContract):
    provider = "none"
