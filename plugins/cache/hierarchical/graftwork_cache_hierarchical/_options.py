"""The tier's options."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from graftwork.api import ConfigurationError, option

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]


@dataclass(frozen=True)
class HierarchicalOptions:
    """The hierarchical cache."""

    enable_hierarchical_cache: bool = option(
        False,
        "Keep KV in host memory too, where it outlasts eviction.",
        aliases=("enable_hicache",),
    )
    hicache_ratio: float = option(2.0, "The host pool as a multiple of the device's.", minimum=0)
    hicache_size: float = option(
        0.0, "The host pool in GB. Unless it is 0, it overrides hicache_ratio.", minimum=0
    )
    hicache_write_policy: Literal["write_through", "write_through_selective", "write_back"] = (
        option("write_through", "Copy a page on its first use, on its second, or at eviction.")
    )
    hicache_io_backend: Literal["kernel", "direct"] = option(
        "kernel", "Gather pages on the device for few large copies, or copy each in place."
    )
    hicache_mem_layout: Literal["page_first", "page_first_direct", "layer_first"] = option(
        "page_first", "Keep a page's layers together on the host, or a layer's pages."
    )
    hicache_storage_backend: str | None = option(None, "The storage behind host memory.")
    hicache_storage_backend_extra_config: str | dict[str, Any] | None = option(
        None, "The settings of the storage and of prefetching, as a JSON object."
    )
    hicache_storage_prefetch_policy: Literal["timeout", "wait_complete", "best_effort"] = option(
        "timeout", "A request waits for storage for a while, until it answers, or not at all."
    )

    def __post_init__(self) -> None:
        if self.enable_hierarchical_cache:
            split_extra_config(self)  # So that a mistake is found before the weights load.


class PrefetchSettings(msgspec.Struct, frozen=True):
    prefetch_threshold: Annotated[int, msgspec.Meta(ge=0)] = 256
    """Fewer tokens than this are not worth asking storage for."""
    prefetch_timeout_base: _Seconds = 1.0
    prefetch_timeout_per_ki_token: _Seconds = 0.25


def split_extra_config(options: HierarchicalOptions) -> tuple[PrefetchSettings, dict[str, Any]]:
    """Those of the tier, and those of the storage."""
    given = options.hicache_storage_backend_extra_config or {}
    if given and not options.hicache_storage_backend:
        raise ConfigurationError(
            "hicache_storage_backend_extra_config needs hicache_storage_backend."
        )
    try:
        values = msgspec.json.decode(given, type=dict) if isinstance(given, str) else given
        prefetch = msgspec.convert(values, PrefetchSettings)
    except msgspec.DecodeError as error:
        raise ConfigurationError(
            f"hicache_storage_backend_extra_config must be a JSON object of settings: {error}"
        ) from None
    return prefetch, {k: v for k, v in values.items() if k not in prefetch.__struct_fields__}
