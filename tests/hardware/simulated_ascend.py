"""torch_npu's attention operators in plain torch, with the limits that its documentation gives."""

import torch
from torch.nn.functional import scaled_dot_product_attention

HALVES = (torch.float16, torch.bfloat16)


def _attend(query, keys, values, scale, visible=None):
    """Each is `[tokens, heads, width]`."""
    by_head = (each.transpose(0, 1)[None].float() for each in (query, keys, values))
    result = scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
    return result[0].transpose(0, 1).to(query.dtype)


def _register_atb_extensions():
    pass


def _npu_paged_attention_v2(
    query, key_cache, block_table, context_lens, *, value_cache, num_kv_heads, num_heads,
    scale_value, out,
):  # fmt: skip
    _, block_size, kv_heads, head_size = key_cache.shape
    assert (query.dtype in HALVES, block_table.dtype) == (True, torch.int32)
    assert (block_size % 16, block_size <= 128, head_size <= 256) == (0, True, True)
    assert query.shape == out.shape == (len(context_lens), num_heads, head_size)
    assert (kv_heads, len(block_table)) == (num_kv_heads, len(context_lens))
    for index, length in enumerate(context_lens):
        assert type(length) is int
        pages = block_table[index, : -(-length // block_size)].long()
        keys, values = (pool[pages].flatten(0, 1)[:length] for pool in (key_cache, value_cache))
        out[index] = _attend(query[index, None], keys, values, scale_value)[0]
    return out


def npu_fused_infer_attention_score(
    query, key, value, *, atten_mask, sparse_mode, input_layout, num_heads, num_key_value_heads,
    scale,
):  # fmt: skip
    (batch, queries, heads, _), (_, keys, kv_heads, _) = query.shape, key.shape
    assert (input_layout, batch, query.dtype in HALVES) == ("BSND", 1, True)
    assert (heads, kv_heads) == (num_heads, num_key_value_heads)
    assert all(each.is_contiguous() for each in (query, key, value))
    visible = None
    if sparse_mode == 3:  # The mask's diagonal ends at the last query and key. True hides.
        assert (atten_mask.shape, atten_mask.dtype) == ((2048, 2048), torch.bool)
        visible = ~atten_mask[keys - queries : keys, :keys]
    else:
        assert (sparse_mode, atten_mask) == (0, None)
    return _attend(query[0], key[0], value[0], scale, visible)[None], None
