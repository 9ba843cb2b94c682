"""Matrix products with their norm, gate and residual, by our own kernels or by oneDNN."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import Packed
from graftwork.layers import RMSNorm
from graftwork_kernels_native import ops
from graftwork_kernels_native.library import Library

NO_GATE = ops.Gating()
# So many weights are unpacked at a time for torch, which keeps them in the processor's cache.
_UNPACKED_AT_ONCE = 2**20


class Projector:
    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self._library = library
        self._dtype = dtype
        self._type = ops.TYPES[dtype]
        self._scratch = torch.empty(0)
        self._many_tokens = _tokens_for_torch(library.instructions, dtype)

    def takes(self, x: Tensor, weight: Tensor | Packed, bias: Tensor | None = None) -> bool:
        """C checks nothing, so whatever is unusual is left to the next provider."""
        if isinstance(weight, Tensor) and not self.is_plain(weight):
            return False
        fits_bias = bias is None or (self.is_plain(bias) and bias.shape == weight.shape[:-1])
        return self.is_rows(x) and x.shape[1] == weight.shape[-1] > 0 and fits_bias

    def is_plain(self, tensor: Tensor) -> bool:
        return tensor.dtype == self._dtype and tensor.is_contiguous()

    def is_rows(self, x: Tensor) -> bool:
        return x.dtype == self._dtype and x.dim() == 2 and x.stride(1) == 1

    def __call__(
        self,
        x: Tensor,
        weight: Tensor | Packed,
        bias: Tensor | None,
        *,
        norm: RMSNorm | None = None,
        gating: ops.Gating = NO_GATE,
        out: Tensor | None = None,
        accumulate: bool = False,
        experts: Tensor | None = None,
    ) -> Tensor:
        """With `experts`, int32 `[tokens, top_k]`, the result has a row for each of them."""
        library, address, (tokens, inputs) = self._library, self._library.address, x.shape
        if tokens >= self._many_tokens and experts is None:
            x = self.rms_norm(x, norm.weight, norm.eps) if norm else x
            result = self._by_torch(x, weight, bias)
            result = self.gate(result, gating) if gating.activation else result
            return result if out is None else out.add_(result) if accumulate else out.copy_(result)
        top_k = 1 if experts is None else experts.shape[1]
        if out is None:
            outputs = weight.shape[-2] // (2 if gating.activation else 1)
            out = library.empty(tokens * top_k, outputs, dtype=self._dtype)
        needed = (tokens + -tokens % 32) * (inputs + -inputs % 32)
        if needed > self._scratch.numel():  # Recordings keep the one that they were made with.
            self._scratch = torch.empty(2 * needed, dtype=torch.float32)
        op = ops.Project(
            ops.PROJECT,
            self._type,
            tokens,
            address(x),
            x.stride(0),
            address(norm.weight) if norm else None,
            norm.eps if norm else 0,
            self._matrix(weight),
            address(bias),
            gating,
            accumulate,
            ops.TYPES[out.dtype],
            address(out),
            address(self._scratch),
            address(experts),
            top_k,
        )
        library.launch(op)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._by_rows(ops.NORM, x, x.shape[1], norm=self._library.address(weight), eps=eps)

    def gate(self, x: Tensor, gating: ops.Gating) -> Tensor:
        return self._by_rows(ops.GATE, x, x.shape[1] // 2, gating=gating)

    def _by_rows(self, kind: int, x: Tensor, width: int, **fields: Any) -> Tensor:
        library, tokens = self._library, x.shape[0]
        out = library.empty(tokens, width, dtype=self._dtype)
        source = library.address(x), x.stride(0)
        library.launch(
            ops.Rowwise(
                kind, self._type, tokens, width, *source, out=library.address(out), **fields
            )
        )
        return out

    def _by_torch(self, x: Tensor, weight: Tensor | Packed, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return functional.linear(x, weight, bias)
        library, (rows, inputs) = self._library, weight.shape
        out, step = x.new_empty(len(x), rows), max(_UNPACKED_AT_ONCE // inputs // 64, 1) * 64
        for start in range(0, rows, step):
            own = slice(start, start + step)
            part = weight[own]
            plain = library.empty(*part.shape, dtype=self._dtype)
            library.launch(
                ops.Unpack(ops.UNPACK, self._type, self._matrix(part), library.address(plain))
            )
            out[:, own] = functional.linear(x, plain, None if bias is None else bias[own])
        return out

    def _matrix(self, weight: Tensor | Packed) -> ops.Matrix:
        address, (rows, inputs) = self._library.address, weight.shape[-2:]
        if isinstance(weight, Tensor):
            return ops.Matrix(self._type, rows, inputs, address(weight))
        packing = weight.packing
        return ops.Matrix(
            ops.CODES[packing.codes],
            rows,
            inputs,
            address(weight.codes),
            packing.group,
            ops.TYPES[packing.scale_dtype],
            address(weight.scales),
            address(weight.offsets),
            address(weight.values),
        )


def _tokens_for_torch(instructions: str, dtype: torch.dtype) -> float:
    """From how many tokens on a product goes to torch, and so to oneDNN or the system's BLAS.

    They reach matrix units, such as AMX, which our kernels don't use. On the other hand they
    reorder the weights in every call, and fuse nothing.
    """
    features: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if dtype == torch.bfloat16 and features.get("amx_bf16"):
        return 32
    is_emulated = dtype == torch.bfloat16 and not features.get("bf16")
    return 32 if instructions == "portable" and not is_emulated else torch.inf
