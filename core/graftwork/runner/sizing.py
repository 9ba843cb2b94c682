"""Which layers share a pool of pages, and how the memory for KV is divided among the pools."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from graftwork.api import AttentionSpec, ConfigurationError, PlatformDefaults
from graftwork.registry.settings import MemoryOptions
from graftwork.scheduler.sliding import window_span

logger = logging.getLogger("graftwork")

MAIN, SLIDING = 0, 1
"""Indices of the groups. The main one exists even without layers: its pages name the prefixes."""

_DEFAULT_RATIO = 0.5
_RATIO_IF_ALL_SLIDE = 1 / 8
# More than every row can hold at once would serve only the cache, and costs bookkeeping.
_MOST_FILLS = 4
_STATE_RATIO = 0.9


@dataclass(frozen=True)
class Sizes:
    page_size: int
    context_length: int
    max_requests: int
    max_prompt_tokens: int
    window: int | None
    """That of the sliding group, if there is one."""

    @property
    def max_tokens(self) -> int:
        return self.max_prompt_tokens + self.max_requests

    @property
    def pages_per_request(self) -> int:
        return -(-self.context_length // self.page_size)

    @property
    def num_groups(self) -> int:
        return 2 if self.window else 1

    def group_of(self, spec: AttentionSpec) -> int:
        return SLIDING if self.window and spec.window and spec.window <= self.window else MAIN


def choose_page_size(options: MemoryOptions, defaults: PlatformDefaults) -> int:
    page_size, limit = options.page_size or defaults.page_size, options.max_total_tokens
    if limit is not None and limit < page_size:
        raise ConfigurationError(
            f"max_total_tokens={limit} is less than one page of {page_size} tokens. Raise it."
        )
    return page_size


def sliding_window(
    options: MemoryOptions,
    specs: Sequence[AttentionSpec],
    context_length: int,
    chunked: bool,
    moves_kv: bool = False,
) -> int | None:
    """The widest window that a request can outgrow. A prompt read whole needs all its pages."""
    windows = [spec.window for spec in specs if spec.window and spec.window < context_length]
    if windows and chunked and not options.disable_hybrid_swa_memory:
        if not moves_kv:
            return max(windows)
        logger.info("Sliding layers free no old pages, as a host tier or a transfer copies them.")
    if options.swa_full_tokens_ratio is not None:
        logger.warning("swa_full_tokens_ratio has no effect, as no layer frees its old pages.")
    return None


def recurrent_rows(
    options: MemoryOptions, most: int, asked: bool, budget: int, slot_bytes: int
) -> int:
    """How many requests may hold state: `most`, or fewer if the user `asked` for no number."""
    if not (asked or options.max_mamba_cache_size):
        ratio = options.mamba_full_memory_ratio or _STATE_RATIO
        most = max(1, min(most, int(budget * ratio / (1 + ratio)) // slot_bytes - 1))
    elif options.mamba_full_memory_ratio:
        logger.warning("mamba_full_memory_ratio has no effect, as a number of requests is given.")
    if (needed := (most + 1) * slot_bytes) >= budget:
        raise ConfigurationError(
            f"Recurrent state for {most} running requests takes {needed / 2**20:.0f} MiB, and "
            f"{max(budget, 0) / 2**20:.0f} MiB is left for it and KV. Lower max_running_requests "
            "or max_mamba_cache_size, or raise mem_fraction_static."
        )
    return most


def pool_pages(
    options: MemoryOptions, sizes: Sizes, budget: int, page_bytes: Sequence[int]
) -> list[int]:
    """Each group's number of pages, given the bytes that one of them takes."""
    even = budget // max(sum(page_bytes), 1)  # An encoder's pages hold nothing.
    if even < 1:
        raise ConfigurationError(
            "No memory is left for KV. Raise mem_fraction_static, lower chunked_prefill_size or "
            "max_running_requests, or use a smaller model."
        )
    span = window_span(sizes.window, sizes.page_size) if sizes.window else 0
    if not span or even < span:
        return [_bounded(options, sizes, even)] * sizes.num_groups
    main_bytes, sliding_bytes = page_bytes
    chosen = options.swa_full_tokens_ratio
    ratio = chosen or (_DEFAULT_RATIO if main_bytes else _RATIO_IF_ALL_SLIDE)
    sliding = int(budget * ratio / (main_bytes + ratio * sliding_bytes))
    if not chosen:
        at_once = sizes.max_requests * span + sizes.max_prompt_tokens // sizes.page_size
        sliding = min(sliding, at_once * _MOST_FILLS)
    sliding = max(sliding, span)
    if main_bytes:
        main = (budget - sliding * sliding_bytes) // main_bytes
    else:
        main = max(round(sliding / ratio), sizes.pages_per_request)
    main = _bounded(options, sizes, main)
    return [main, min(sliding, main, max(int(main * (chosen or 1)), span))]


def _bounded(options: MemoryOptions, sizes: Sizes, num_pages: int) -> int:
    num_pages = min(num_pages, sizes.max_requests * sizes.pages_per_request * _MOST_FILLS)
    limit = options.max_total_tokens
    if limit is None:
        return num_pages
    if limit // sizes.page_size > num_pages:
        logger.warning(
            "The KV pool has %d tokens, fewer than max_total_tokens.", num_pages * sizes.page_size
        )
    return min(num_pages, limit // sizes.page_size)
