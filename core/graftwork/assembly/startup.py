"""Brings the step loop up, and reports how it ends."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import torch

from graftwork.api import ConfigurationError, EngineError, Platform, PlatformContext
from graftwork.assembly.device import DeviceHalf
from graftwork.assembly.loop import build_loop
from graftwork.assembly.providers import Assembly
from graftwork.registry import Setup
from graftwork.registry.nodes import local_devices
from graftwork.registry.settings import MemoryOptions, ProcessOptions, RolloutOptions
from graftwork.runner.directories import writable_directory
from graftwork.runner.loop import StepLoop
from graftwork.runner.watchdog import Watchdog
from graftwork.transport.link import Link
from graftwork.transport.messages import Failed, FromLoop, ToLoop

logger = logging.getLogger("graftwork")

Start = Callable[[Setup, Platform, Link[FromLoop, ToLoop], Watchdog, ExitStack], StepLoop]


def build_platform(setup: Setup, dp_rank: int, rank: int = 0) -> Platform:
    own, local = local_devices(setup, dp_rank, rank)
    cache_dir = setup.get(ProcessOptions).cache_path
    context = PlatformContext(
        device_index=own,
        all_device_indices=local,
        memory_fraction=setup.get(MemoryOptions).mem_fraction_static,
        cache_dir=writable_directory(cache_dir, "cache_dir") if cache_dir else None,
    )
    platform: Platform = setup.build(setup.platform, context)
    return platform


def _start_alone(
    dp_rank: int,
    setup: Setup,
    platform: Platform,
    link: Link[FromLoop, ToLoop],
    watchdog: Watchdog,
    cleanup: ExitStack,
) -> StepLoop:
    assembly = Assembly(setup)
    device = DeviceHalf(setup, assembly, platform, cleanup)
    return build_loop(setup, assembly, device, link, watchdog, cleanup, dp_rank)


def serve(
    setup: Setup,
    link: Link[FromLoop, ToLoop],
    dp_rank: int = 0,
    once_ready: Callable[[], None] = lambda: None,
    start: Start | None = None,
) -> None:
    """Send `Ready` and run until `Stop`. Whatever goes wrong is sent as `Failed`."""
    start = start or partial(_start_alone, dp_rank)
    timeout = setup.get(ProcessOptions).watchdog_timeout
    dist_timeout = setup.get(RolloutOptions).dist_timeout
    try:
        platform = build_platform(setup, dp_rank)
        watchdog = Watchdog(timeout, dist_timeout, lambda why: link.send(Failed(why, False)))
        with closing(watchdog), platform.activate(), torch.inference_mode(), ExitStack() as cleanup:
            loop = start(setup, platform, link, watchdog, cleanup)
            once_ready()
            try:
                loop.run()
            finally:
                del loop  # The platform can give back only the memory that nothing holds.
    except (ConfigurationError, EngineError) as error:
        link.send(Failed.of(error))
    except Exception as error:
        logger.exception("The step loop has failed.")
        link.send(Failed.of(error))
