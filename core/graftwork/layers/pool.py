"""Writes to a KV pool, whose type may be narrower than the model's."""

import torch
from torch import Tensor


def store_in_pool(pool: Tensor, slots: Tensor, heads: Tensor) -> None:
    """Put `[tokens, kv_heads, head_dim]` in the int64 `slots`, saturating what is out of range."""
    if heads.dtype != pool.dtype:
        limit = min(torch.finfo(pool.dtype).max, torch.finfo(heads.dtype).max)
        # As bytes, since PyTorch's indexing lacks the 8-bit floats.
        heads = heads.clamp(-limit, limit).to(pool.dtype).view(torch.uint8)
        pool = pool.view(torch.uint8)
    pool.flatten(0, 1).index_copy_(0, slots, heads)
