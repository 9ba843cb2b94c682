"""Starts a platform and has it compute something."""

import numpy as np
import torch

from graftwork.api import CommandContext, Platform, PlatformContext
from graftwork_commands_doctor.report import Running


def try_platform(context: CommandContext, name: str) -> Running:
    [platform] = context.build_enabled("platform", [name], PlatformContext()).values()
    with platform.activate():
        dtype = platform.choose_dtype(torch.bfloat16)
        ones = platform.upload(np.ones((16, 16), np.float32)).to(dtype)
        if not (platform.download((ones @ ones).float()).wait() == 16).all():
            raise RuntimeError("a product of two small matrices came out wrong")
        return Running(
            devices=_name_devices(platform),
            dtype=str(dtype).removeprefix("torch."),
            records_steps=platform.recorder is not None,
            collectives=platform.collectives,
        )


def _name_devices(platform: Platform) -> list[str]:
    """Only the first is opened, since that takes memory on it, or all of it."""
    module = getattr(torch, platform.device.type, None)
    if not (module and hasattr(module, "mem_get_info")):
        return [str(platform.device)]
    free, total = (size / 2**30 for size in module.mem_get_info())
    first = f"{platform.device}: {module.get_device_name()}, {free:.1f} of {total:.1f} GiB free"
    others = module.device_count() - 1
    return [first, f"{others} more"] if others else [first]
