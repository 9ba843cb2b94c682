"""Picks a projection's kernels by the number of tokens and the kind of weight."""

from dataclasses import dataclass

import torch
from torch import Tensor

from graftwork.api import Packed
from graftwork.layers import RMSNorm
from graftwork_kernels_triton import rowwise
from graftwork_kernels_triton.device import Gpu
from graftwork_kernels_triton.matmul import matmul
from graftwork_kernels_triton.matvec import matvec
from graftwork_kernels_triton.split_matmul import split_matmul
from graftwork_kernels_triton.tiling import (
    choose_packed_tile,
    choose_rounded_tile,
    choose_splits,
    choose_tile,
)
from graftwork_kernels_triton.unpacking import unpack

_MATVEC_BYTES = 28 * 2**20
# Past this, unpacking once for the library's product beats unpacking for every tile of tokens.
_UNPACK_TOKENS = 256


@dataclass(frozen=True)
class Projector:
    gpu: Gpu
    deterministic: bool

    def suits_matvec(self, tokens: int, weight: Tensor | Packed) -> bool:
        """Each token reads the weights again, which only pays while launches cost more."""
        if self.deterministic:
            return False  # They sum in an order of their own.
        size = (weight if isinstance(weight, Tensor) else weight.codes).nbytes
        return tokens == 1 or (tokens <= 4 and tokens * size <= _MATVEC_BYTES)

    def __call__(
        self,
        x: Tensor,
        weight: Tensor | Packed,
        bias: Tensor | None,
        *,
        out: Tensor | None = None,
        norm: RMSNorm | None = None,
        activation: str | None = None,
        accumulate: bool = False,
    ) -> Tensor:
        """The result goes to `out`, or is added to it. With an `activation` there is no `out`."""
        gpu, tokens, (rows, inputs) = self.gpu, x.shape[0], weight.shape
        gated, dtype = activation is not None, x.dtype

        def target() -> Tensor:
            return x.new_empty(tokens, rows // (1 + gated), dtype=dtype) if out is None else out

        if self.suits_matvec(tokens, weight):
            return matvec(gpu, x, weight, bias, target(), norm, activation, accumulate)
        if isinstance(weight, Packed) and (codes := self._rounded_type(weight)):
            x, scales = rowwise.round_inputs(gpu, x, norm, codes)
            tile = choose_rounded_tile(gpu, tokens, rows, weight.packing.group < inputs)
            return matmul(gpu, tile, x, weight, bias, target(), activation, accumulate, scales)
        if norm:
            x = rowwise.rms_norm(gpu, x, norm.weight, norm.eps)
        if isinstance(weight, Packed):
            # Logits come in float32, and an unpacked head would be too large.
            is_head = out is not None and out.dtype != dtype
            if tokens <= _UNPACK_TOKENS or self.deterministic or is_head:
                tile = choose_packed_tile(gpu, tokens, x.itemsize, self.deterministic)
                rest = x, weight, bias, target(), activation, accumulate
                splits = 1 if self.deterministic else choose_splits(gpu, tile, tokens, rows)
                return (
                    split_matmul(gpu, tile, splits, *rest)
                    if splits > 1
                    else matmul(gpu, tile, *rest)
                )
            weight = unpack(gpu, weight, dtype)
        if ours := choose_tile(gpu, tokens, rows, inputs, x.itemsize, gated, self.deterministic):
            return matmul(gpu, ours, x, weight, bias, target(), activation, accumulate)
        if activation:
            return rowwise.gate(gpu, torch.nn.functional.linear(x, weight, bias), activation)
        return _project_by_library(x, weight, bias, target(), accumulate)

    def _rounded_type(self, weight: Packed) -> torch.dtype | None:
        """The 8-bit type in which the matrix units can take this product, if it may be rounded."""
        packing = weight.packing
        tiles_evenly = packing.group == weight.shape[1] or packing.group % 128 == 0
        if self.deterministic or packing.offsets or not (packing.rounds_inputs and tiles_evenly):
            return None
        if packing.codes == "e4m3" and self.gpu.multiplies_fp8:
            return torch.float8_e4m3fn
        return torch.int8 if packing.codes == "int8" else None


def _project_by_library(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool
) -> Tensor:
    if accumulate:
        out.addmm_(x, weight.T)
        return out if bias is None else out.add_(bias)
    if out.dtype == x.dtype:
        if bias is not None:
            return torch.addmm(bias, x, weight.T, out=out)
        return torch.mm(x, weight.T, out=out)
    if x.is_cuda and not torch.version.hip:  # Only cuBLAS is known to write a wider type.
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    else:
        out.copy_(x @ weight.T)
    return out if bias is None else out.add_(bias)
