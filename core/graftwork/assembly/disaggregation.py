"""Makes a step loop one half of a disaggregated pair."""

import json
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any

from graftwork.api import ConfigurationError, KVTransfer, Model, TransferContext
from graftwork.registry import Setup
from graftwork.registry.settings import DisaggregationOptions, ReplicaOptions, RolloutOptions
from graftwork.runner.control import Control, Later
from graftwork.runner.parcels import Parcels
from graftwork.runner.pooling import PoolingModel
from graftwork.runner.runner import Runner
from graftwork.runner.stages import Stages
from graftwork.scheduler import Scheduler
from graftwork.scheduler.handover import Handover, Receiving, Sending
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.commands import Update

logger = logging.getLogger("graftwork")

_DEFAULT_BUFFER_BYTES = 4 << 30
_NO_BEARING_ON_KV = ("dtype", "quantization_config", "torch_dtype", "transformers_version")
"""A checkpoint's settings in which the two servers may differ."""


def check_transferable(setup: Setup, model: Model) -> None:
    """Refuses a model whose prompts leave no pages, or some state that those don't hold."""
    refusals = {
        "a model that embeds or classifies": isinstance(model, PoolingModel),
        "a model with recurrent layers": model.recurrent,
    }
    for what, applies in refusals.items():
        if applies and setup.get(DisaggregationOptions).role:
            raise ConfigurationError(f"disaggregation_mode can't be used with {what}.")


def attach_handover(
    setup: Setup,
    runner: Runner,
    parcels: Parcels,
    scheduler: Scheduler,
    stages: Stages,
    control: Control,
    dp_rank: int,
    cleanup: ExitStack,
) -> dict[str, Any]:
    """Gives the resolved options. Call it last but for adapters, so that no KV waits for others."""
    options, entry = setup.get(DisaggregationOptions), setup.choose("transfer")
    assert options.role
    parcels.buffer = _allocate(options, runner, scheduler, parcels.page_bytes)
    context = TransferContext(
        role=options.role,
        buffer=parcels.buffer,
        host=options.disaggregation_host or "127.0.0.1",
        port=options.disaggregation_bootstrap_port,
        timeout=options.disaggregation_timeout,
        dp_rank=dp_rank,
        dp_size=setup.get(ReplicaOptions).num_replicas,
    )
    transfer: KVTransfer = setup.build(entry, context)
    cleanup.callback(transfer.close)
    cleanup.callback(runner.platform.synchronize)  # No copy may outlive the buffer.
    runner.platform.synchronize()  # Side work doesn't wait for the made-up steps of start-up.
    handover = (Sending if options.role == "prefill" else Receiving)(
        scheduler,
        transfer,
        parcels,
        _terms(runner, parcels, scheduler.pool.page_size),
        setup.get(RolloutOptions).weight_version,
    )
    scheduler.handover = handover
    scheduler.prerequisites.append(handover)
    stages.plan = partial(_plan, handover, stages.plan)
    control.chores.append(lambda: handover.needs_polling)
    for kind, handler in control.handlers.items():
        if issubclass(kind, Update):
            control.handlers[kind] = partial(_update, handover, handler)
    return {
        "disaggregation_transfer_backend": entry.name,
        "disaggregation_host": context.host,
        "disaggregation_bootstrap_port": context.port or transfer.port or 0,
        "disaggregation_buffer_mb": -(-len(parcels.buffer) // 2**20),
    }


def _plan(handover: Handover, plan_step: Callable[[], StepPlan | None]) -> StepPlan | None:
    handover.poll()
    plan = plan_step()
    handover.launch_copies()
    return plan


def _update(handover: Handover, handler: Callable[[Update], Later], command: Update) -> Later:
    later = handler(command)

    def finish() -> Any:
        answer = later.finish()
        handover.weights_changed(command.weight_version)
        return answer

    return Later(finish)


def _allocate(
    options: DisaggregationOptions, runner: Runner, scheduler: Scheduler, page_bytes: int
) -> Any:
    pool = scheduler.pool
    longest = pool.pages_for(runner.model.context.context_length) * page_bytes
    size = min(max(longest, _DEFAULT_BUFFER_BYTES), pool.num_pages * page_bytes)
    size = (options.disaggregation_buffer_mb or 0) << 20 or size
    try:
        buffer = runner.platform.allocate_pinned(size)
    except ConfigurationError as error:
        raise ConfigurationError(
            f"The buffer for KV transfers needs {size >> 20} MiB of host memory, and {error}. "
            "Set disaggregation_buffer_mb to less."
        ) from error
    tokens = size // page_bytes * pool.page_size
    logger.info("The buffer for KV transfers holds %d tokens in %d MiB.", tokens, size >> 20)
    return buffer


def _terms(runner: Runner, parcels: Parcels, page_size: int) -> dict[str, str]:
    """What both servers must have in common for one's pages to mean the same to the other."""
    context = runner.model.context
    runs = ((len(list(run)), *shape) for shape, run in groupby(parcels.shapes))
    head = runner.drafter.head if runner.drafter else None
    return {
        "the architecture": context.config.architecture,
        "dtype": str(context.dtype),
        "kv_cache_dtype": str(runner.attention.kv[0].keys.dtype),
        "page_size": str(page_size),
        "context_length": str(context.context_length),  # Some rotary scalings follow it.
        **{
            f"the model's {name}": json.dumps(value, sort_keys=True, default=str)
            for name, value in context.config.values.items()
            if not (name.startswith("_") or name in _NO_BEARING_ON_KV)
        },
        "the draft head": head.context.config.architecture if head else "none",
        "the KV's shape": ", ".join(
            f"{count} pools of {heads} heads of {size} bytes" for count, _, heads, size in runs
        ),
        "byte order": sys.byteorder,
    }
