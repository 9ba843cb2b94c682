"""Both phases through FlashInfer's paged prefill, which takes any number of queries a request."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork.api import (
    AttentionBackend,
    AttentionBatch,
    AttentionContext,
    ConfigurationError,
    Download,
    LayerKV,
)

logger = logging.getLogger("graftwork")

_HEAD_DIMS = (64, 128, 256)


@dataclass
class _Planner:
    wrapper: Any
    sent: Download | None = None
    """A plan is staged in one pinned buffer. This tells when the device has read it."""


class FlashInferAttention(AttentionBackend):
    kernels = "fa2"
    workspace_bytes = 256 * 2**20

    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        if reason := self._refusal():
            raise ConfigurationError(reason)
        device = context.platform.device
        self._workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device)
        logger.info("Loading FlashInfer. The first time, it compiles for a minute or two.")
        try:
            from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper

            # Two take turns, so that planning a step never waits for the one before.
            self._planners = [
                _Planner(Wrapper(self._workspace, "NHD", backend=self.kernels)) for _ in range(2)
            ]
            one = np.ones(1, np.int32)
            self.prepare(AttentionBatch(rows=one - 1, query_lens=one, kv_lens=one, num_padded=1))
        except Exception as error:
            logger.warning("FlashInfer's %s kernels can't be loaded: %s", self.kernels, error)
            raise ConfigurationError(
                "FlashInfer failed to load its kernels, which it builds with nvcc and ninja. "
                "Install those, or the flashinfer-jit-cache package."
            ) from error

    def _refusal(self) -> str | None:
        context = self.context
        if context.platform.device.type != "cuda" or torch.version.hip:
            return "It needs an NVIDIA GPU."
        if context.layout.dtype not in (torch.float16, torch.bfloat16):
            return "It needs dtype float16 or bfloat16."
        if context.spec.head_dim not in _HEAD_DIMS:
            return f"It takes heads of the widths {_HEAD_DIMS}, not {context.spec.head_dim}."
        return None

    def prepare(self, batch: AttentionBatch) -> None:
        context, spec, page_size = self.context, self.context.spec, self.context.layout.page_size
        counts = (batch.kv_lens + page_size - 1) // page_size
        table = context.page_table.host[batch.rows, : counts.max()]
        pages = table[np.arange(table.shape[1]) < counts[:, None]]
        self._num_queries = int(batch.query_lens.sum())
        self._planners.reverse()
        planner = self._planners[0]
        if planner.sent:
            planner.sent.wait()
        planner.wrapper.plan(
            _pinned([0, *batch.query_lens.cumsum()]),
            _pinned([0, *counts.cumsum()]),
            context.platform.upload(pages),
            _pinned(batch.kv_lens - (counts - 1) * page_size),
            spec.num_heads,
            spec.num_kv_heads,
            spec.head_dim,
            page_size,
            causal=True,
            sm_scale=spec.scale,
            window_left=spec.window - 1 if spec.window else -1,
            q_data_type=context.layout.dtype,
            seq_lens=_pinned(batch.kv_lens),
            max_token_per_sequence=int(batch.query_lens.max()),
        )
        planner.sent = context.platform.download(self._workspace[:1])

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        count = self._num_queries
        self._planners[0].wrapper.run(queries[:count], (kv.keys, kv.values), out=out[:count])


class HopperAttention(FlashInferAttention):
    kernels = "fa3"
    workspace_bytes = 16 * 2**20

    def _refusal(self) -> str | None:
        if reason := super()._refusal():
            return reason
        is_hopper = torch.cuda.get_device_capability(self.context.platform.device)[0] == 9
        return None if is_hopper else "It needs a Hopper GPU, such as the H100."


def _pinned(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32)).pin_memory()
