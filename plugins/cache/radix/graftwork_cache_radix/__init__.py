"""A radix-tree prefix cache with LRU and LFU eviction."""
