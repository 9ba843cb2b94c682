"""Process groups from the backends that vendors' packages register with torch."""

from typing import Any

import torch

from graftwork.api import ConfigurationError


def registered_group(name: str, store: Any, rank: int, size: int) -> Any:
    """As `init_process_group` would make it, but without touching torch's default group."""
    c10d: Any = torch.distributed.distributed_c10d
    plugin = c10d.Backend._plugins.get(name.upper())
    if plugin is None:
        raise ConfigurationError(f"Several ranks need {name}, which no package has registered.")
    options = c10d._DistributedBackendOptions()
    options.store, options.group_rank, options.group_size = store, rank, size
    options.timeout = c10d.default_pg_timeout
    options.group_id, options.global_ranks_in_group = "graftwork", list(range(size))
    return plugin.creator_fn(options, None)
