"""How dimensions and packed weights are cut, without any process."""

from types import SimpleNamespace

import pytest
import torch

from graftwork.api import ConfigurationError, Matrix, Packed, Packing
from graftwork.layers import Share, split, split_heads
from graftwork.layers.cuts import Cut


def contexts(size, quantization=None):
    ranks = (SimpleNamespace(rank=rank, size=size) for rank in range(size))
    return [SimpleNamespace(ranks=one, quantization=quantization) for one in ranks]


def indices(share):
    return [index for run in share.runs for index in run]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(32, 8, 4), (28, 4, 8), (14, 2, 3), (9, 3, 2), (5, 1, 4)]
)
def test_each_query_head_is_held_once_and_with_its_kv_head(heads, kv_heads, size):
    shares = [split_heads(context, heads, kv_heads) for context in contexts(size)]
    assert [head for share in shares for head in indices(share.queries)] == list(range(heads))
    for share in shares:
        queries, kv = indices(share.queries), indices(share.kv)
        local = [kv[index // (len(queries) // len(kv))] for index in range(len(queries))]
        assert local == [head // (heads // kv_heads) for head in queries]


def test_too_few_heads_are_refused_on_every_rank():
    for context in contexts(5):
        with pytest.raises(ConfigurationError, match=r"num_attention_heads is 4.*tp_size=5"):
            split_heads(context, 4, 2)


def test_packed_weights_are_cut_between_groups():
    sizes = [split(context, 11008, "size").size for context in contexts(4, quantization=True)]
    assert sizes == [2688, 2816, 2688, 2816]


def cut(start, stop):
    matrix = Matrix(name="down.weight", shape=(4, 256))
    return Cut(matrix, Share(4, (range(1, 3),)), Share(256, (range(start, stop),)))


def packed(**settings):
    packing = Packing(scale_dtype=torch.float32, offsets=True, **settings)
    stored = torch.randint(256, (4, 32 * packing.bits), dtype=torch.uint8)
    return Packed(packing, stored, *torch.rand(2, 4, 256 // packing.group))


@pytest.mark.parametrize(
    ("codes", "group", "start", "smaller"),
    [("int4", 32, 96, 32), ("int8", 256, 96, 64), ("int4", 128, 96, 32), ("int4", 64, 80, 16)],
)
def test_a_packed_part_unpacks_to_that_part(codes, group, start, smaller):
    whole = packed(codes=codes, group=group)
    part = cut(start, start + 64).of_packed(whole)
    assert part.packing.group == smaller
    assert torch.equal(part.unpack(), whole.unpack()[1:3, start : start + 64])


@pytest.mark.parametrize(("start", "stop"), [(0, 48), (8, 72)])
def test_a_part_that_no_kernel_takes_is_plain(start, stop):
    assert cut(start, stop).packing(packed(codes="int4", group=128).packing) is None
