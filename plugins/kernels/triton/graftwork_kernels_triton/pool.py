"""A KV pool of 8-bit floats: which devices can have one, and what fits in it."""

import torch
import triton
import triton.language as tl

from graftwork.api import ConfigurationError


def check_pool_type(dtype: torch.dtype | None) -> None:
    if dtype != torch.float8_e4m3fn or triton.knobs.runtime.interpret:
        return
    target = triton.runtime.driver.active.get_current_target()
    if target.backend == "cuda" and target.arch < 89:
        raise ConfigurationError(
            "With Triton, kv_cache_dtype=fp8_e4m3 needs an Ada, Hopper or later GPU. Use fp8_e5m2."
        )


@triton.jit
def saturate(x: tl.tensor, pool: tl.tensor) -> tl.tensor:
    """`x` within the range of the pool's type, as not every device's conversion sees to that."""
    if pool.dtype.element_ty == tl.float8e4nv:
        x = tl.clamp(x.to(tl.float32), -448.0, 448.0, tl.PropagateNan.ALL)
    elif pool.dtype.element_ty == tl.float8e5:
        x = tl.clamp(x.to(tl.float32), -57344.0, 57344.0, tl.PropagateNan.ALL)
    return x
