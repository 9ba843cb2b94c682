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


@pytest.mark.parametrize(("codes", "group"), [("int4", 32), ("int8", 256)])
def test_a_packed_part_unpacks_to_that_part(codes, group):
    packing = Packing(codes=codes, group=group, scale_dtype=torch.float32, offsets=True)
    stored = torch.randint(256, (4, 32 * packing.bits), dtype=torch.uint8)
    whole = Packed(packing, stored, *torch.rand(2, 4, 256 // group))
    assert torch.equal(cut(96, 160).of_packed(whole).unpack(), whole.unpack()[1:3, 96:160])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [({"group": 128}, "groups of 128"), ({"group": 32, "reordered": True}, "desc_act")],
)
def test_a_cut_through_a_group_is_refused(settings, complaint):
    packing = Packing(codes="int4", scale_dtype=torch.float32, **settings)
    with pytest.raises(ConfigurationError, match=f"down.weight.*{complaint}"):
        cut(0, 64).packing(packing)
