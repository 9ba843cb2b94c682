"""Keeps the first layers' matrices in the host's memory, where the device reads them."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.api import Platform

logger = logging.getLogger("graftwork")

_GIB = 2**30


class Offload:
    def __init__(self, platform: Platform, gib: float) -> None:
        self._platform = platform
        self._allowed = gib * _GIB
        self._used = 0

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """None for a matrix that no longer fits in the allowance."""
        size = math.prod(shape) * dtype.itemsize
        if not size or self._used + size > self._allowed:
            return None
        self._used += size
        return self._platform.allocate_on_host(size).view(dtype).view(*shape)

    def report(self) -> None:
        if self._used:
            logger.info("%.2f GiB of the weights stay in host memory.", self._used / _GIB)
        else:
            logger.warning("cpu_offload_gb has no effect: none of the model's matrices fits in it.")
