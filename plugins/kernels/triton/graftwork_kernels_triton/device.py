"""What kernels need to know of the device, and how they overlap on it.

With `CHAINED` (programmatic dependent launch), a kernel starts while the ones before it still run.
Until it has called `await_inputs`, it may read only what no recent kernel writes, such as weights
and uploads, and may write nothing. Some program must call it, or else the kernel could end before
its predecessor and release its successor early.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
import triton
import triton.language as tl

from graftwork.api import ConfigurationError

cuda: Any = getattr(tl.extra, "cuda", None)  # Other vendors' builds of Triton may lack it.


@dataclass(frozen=True)
class Gpu:
    processors: int
    shared_memory: int
    """Bytes that one program may use."""
    chains: bool
    multiplies_fp8: bool = False

    @cached_property
    def launch(self) -> dict[str, bool]:
        """Keywords for every launch. Other vendors' compilers refuse `launch_pdl`."""
        return {"CHAINED": True, "launch_pdl": True} if self.chains else {"CHAINED": False}


@cache
def describe(device: torch.device) -> Gpu:
    if triton.knobs.runtime.interpret:
        return Gpu(processors=8, shared_memory=227 * 1024, chains=False)
    if device.type == "cpu":
        raise ConfigurationError("Triton kernels need a GPU. Choose a provider that runs on a CPU.")
    driver = triton.runtime.driver.active
    target, facts = driver.get_current_target(), driver.utils.get_device_properties(device.index)
    return Gpu(
        processors=facts["multiprocessor_count"],
        shared_memory=facts["max_shared_mem"],
        chains=target.backend == "cuda" and target.arch >= 90,
        multiplies_fp8=target.backend == "cuda" and target.arch >= 89,
    )


def ceil_div(total: int, size: int) -> int:
    # Triton's own helpers take microseconds a call on the host.
    return -(-total // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Let the next kernel start, and wait until all earlier ones have ended."""
    if CHAINED:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Start bringing these lines into the L2 cache."""
    if CHAINED:
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
