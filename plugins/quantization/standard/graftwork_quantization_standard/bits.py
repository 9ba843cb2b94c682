"""Numbers of less than a byte."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def words_for(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def split_words(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of int32, lowest bits first, a byte each."""
    data = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    # The shortest run of bytes that ends where a field does.
    run = math.lcm(bits, 8) // 8
    data = functional.pad(data, (0, -data.shape[-1] % run)).reshape(*data.shape[:-1], -1, run)
    fields = []
    for start in range(0, run * 8, bits):
        byte, shift = divmod(start, 8)
        field = data[..., byte] >> shift
        if shift + bits > 8:
            field |= data[..., byte + 1] << 8 - shift
        fields.append(field & (1 << bits) - 1)
    return torch.stack(fields, dim=-1).flatten(-2)[..., :count]


def centre(fields: Tensor, bits: int) -> Tensor:
    """Unsigned fields less half their range, in int8."""
    return (fields - (1 << bits - 1)).view(torch.int8)


def pair_up(codes: Tensor) -> Tensor:
    """Two four-bit codes to a byte."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def read_scales(stored: Tensor) -> Tensor:
    """In float32. Bytes are e8m0, which is a float32's exponent alone."""
    if stored.dtype == torch.uint8:
        return (stored.int() << 23).view(torch.float32)
    return stored.float()
