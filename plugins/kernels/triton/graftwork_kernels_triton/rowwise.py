"""The norm, the gate and the rounding of inputs, as kernels of their own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.layers import RMSNorm
from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div, power_of_two


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x * share


@triton.jit
def _norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    scale = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(CHAINED)
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, values * scale, inside)


def rms_norm(gpu: Gpu, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    width = x.shape[-1]
    rows = x if x.dim() == 2 else x.reshape(-1, width)
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    block = power_of_two(width)
    _norm_kernel[(rows.shape[0],)](
        rows, weight, out, rows.stride(0), eps, width, block,
        num_warps=min(max(block // 512, 1), 8), **gpu.launch,
    )  # fmt: skip
    return out


@triton.jit
def _round_kernel(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    IS_INT: tl.constexpr = out.dtype.element_ty.is_int()
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if norm is not None:
        weights = tl.load(norm + columns, inside, 0.0)
    await_inputs(CHAINED)
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * weights.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / (127.0 if IS_INT else 448.0)
    values *= 1 / scale
    tl.store(out + row * WIDTH + columns, tl.floor(values + 0.5) if IS_INT else values, inside)
    tl.store(scales + row, scale)


def round_inputs(
    gpu: Gpu, x: Tensor, norm: RMSNorm | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each token, first normalized if asked, in an 8-bit `dtype`; and its float32 scale."""
    (tokens, width), block = x.shape, power_of_two(x.shape[1])
    out, scales = x.new_empty(x.shape, dtype=dtype), x.new_empty(tokens, dtype=torch.float32)
    _round_kernel[(tokens,)](
        x, norm.weight if norm else None, norm.eps if norm else 0.0, out, scales, x.stride(0),
        width, block, num_warps=min(max(block // 512, 1), 16), **gpu.launch,
    )  # fmt: skip
    return out, scales


@triton.jit
def _gate_kernel(
    x: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    await_inputs(CHAINED)
    gates = tl.load(x + row * stride + columns, inside).to(tl.float32)
    ups = tl.load(x + row * stride + width + columns, inside).to(tl.float32)
    tl.store(out + row * width + columns, activate(gates, ACTIVATION) * ups, inside)


def gate(gpu: Gpu, x: Tensor, activation: str) -> Tensor:
    tokens, width, block = x.shape[0], x.shape[1] // 2, 1024
    out = x.new_empty(tokens, width)
    grid = (tokens * ceil_div(width, block),)
    _gate_kernel[grid](x, out, x.stride(0), width, activation, block, **gpu.launch)
    return out
