"""Attention on torch_npu's operators. They take lengths from the host, so neither is recorded."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import (
    AttentionBackend,
    AttentionBatch,
    AttentionContext,
    ConfigurationError,
    LayerKV,
)
from graftwork_hardware_accelerator.platform import import_vendor_module
from graftwork_hardware_npu.platform import NpuPlatform

_BOTTOM_RIGHT_CAUSAL = 3
_MASK_SIZE = 2048
"""In that mode the operator takes one triangle of this size, whatever the lengths."""


class _Ascend(AttentionBackend):
    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        platform, spec = context.platform, context.spec
        if not (isinstance(platform, NpuPlatform) and platform.has_bfloat16()):
            # Older chips, which also lack bfloat16, want the pool in a tiled layout.
            raise ConfigurationError("The ascend backend needs an Atlas A2 or later NPU.")
        limits = {
            "float16 or bfloat16": context.dtype in (torch.float16, torch.bfloat16),
            "layers without a sliding window": spec.window is None,
            "a head size that is a multiple of 16, up to 256": spec.head_dim in range(16, 257, 16),
            "at most 64 heads to a KV head": spec.num_heads <= 64 * spec.num_kv_heads,
        }
        if unmet := [limit for limit, is_met in limits.items() if not is_met]:
            raise ConfigurationError(f"The ascend backend needs {' and '.join(unmet)}.")
        self._ops = platform.torch_npu

    def _pages(self, rows: NDArray[np.int32], length: int) -> NDArray[np.int32]:
        return self.context.page_table.host[rows, : -(-length // self.context.layout.page_size)]


class PagedDecode(_Ascend):
    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        if context.layout.page_size not in range(16, 129, 16):
            raise ConfigurationError(
                "The ascend backend needs a page_size that is a multiple of 16, up to 128."
            )
        try:
            # Otherwise the first step would find out that the operator's library is missing.
            import_vendor_module("torch_npu.op_plugin.atb._atb_ops")._register_atb_extensions()
        except OSError as error:
            raise ConfigurationError(f"The ascend backend needs NNAL: {error}") from error

    def prepare(self, batch: AttentionBatch) -> None:
        self._lengths = batch.kv_lens.tolist()
        self._table = self.context.platform.upload(self._pages(batch.rows, max(self._lengths)))

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        spec, count = self.context.spec, len(self._lengths)
        self._ops.atb._npu_paged_attention_v2(
            queries[:count],
            kv.keys,
            self._table,
            self._lengths,
            value_cache=kv.values,
            num_kv_heads=spec.num_kv_heads,
            num_heads=spec.num_heads,
            scale_value=spec.scale,
            out=out[:count],
        )


@dataclass(frozen=True)
class _Chunk:
    queries: slice
    pages: Tensor
    length: int


class FusedPrefill(_Ascend):
    """Gathers a request's pages, as the paged operator's chunks must start at multiples of 128."""

    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        self._hidden = context.platform.upload(~np.tri(_MASK_SIZE, dtype=np.bool_))

    def prepare(self, batch: AttentionBatch) -> None:
        pages = self.context.platform.upload(self._pages(batch.rows, int(batch.kv_lens.max())))
        ends, size = batch.query_lens.cumsum().tolist(), self.context.layout.page_size
        self._chunks = [
            _Chunk(slice(start, end), own[: -(-length // size)], length)
            for start, end, own, length in zip(
                [0, *ends[:-1]], ends, pages, batch.kv_lens.tolist(), strict=True
            )
        ]

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        spec = self.context.spec
        for chunk in self._chunks:
            keys, values = (
                pool.index_select(0, chunk.pages).flatten(0, 1)[None, : chunk.length]
                for pool in (kv.keys, kv.values)
            )
            own = queries[None, chunk.queries]
            is_single = own.shape[1] == 1  # It sees every key, and has a kernel of its own.
            attended, _ = self._ops.npu_fused_infer_attention_score(
                own,
                keys,
                values,
                atten_mask=None if is_single else self._hidden,
                sparse_mode=0 if is_single else _BOTTOM_RIGHT_CAUSAL,
                input_layout="BSND",
                num_heads=spec.num_heads,
                num_key_value_heads=spec.num_kv_heads,
                scale=spec.scale,
            )
            out[chunk.queries] = attended[0]
