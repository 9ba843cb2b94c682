"""Reads a safetensors file in a request's body. The library would copy it whole, with the GIL."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np

from graftwork.api import RequestError

if TYPE_CHECKING:
    from torch import Tensor

_DTYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "U8": "uint8",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_Offset = Annotated[int, msgspec.Meta(ge=0)]
_Length = Annotated[int, msgspec.Meta(ge=1)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Length, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Offset, _Offset]


def read_tensors(body: bytes) -> Iterator[tuple[str, "Tensor"]]:
    """One at a time. The file is the length of a JSON header in eight bytes, that, and the data."""
    import torch

    start = 8 + int.from_bytes(body[:8], "little")
    entries = _read_header(memoryview(body)[8:start])
    data = np.frombuffer(body, np.uint8)[start:]
    # Entries that overlap could make a small body fill the disk.
    room = len(data)
    for name, entry in entries.items():
        if entry.dtype not in _DTYPES:
            raise RequestError(f"A tensor's dtype must be one of {', '.join(_DTYPES)}.")
        dtype, (first, end) = getattr(torch, _DTYPES[entry.dtype]), entry.data_offsets
        room -= (size := math.prod(entry.shape) * dtype.itemsize)
        if end - first != size or end > len(data) or room < 0:
            raise RequestError(f"The safetensors data for {name!r} is damaged or cut short.")
        yield name, torch.from_numpy(data[first:end].copy()).view(dtype).view(entry.shape)


def _read_header(text: memoryview) -> dict[str, _Entry]:
    try:
        header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        return {name: msgspec.json.decode(entry, type=_Entry) for name, entry in header.items()}
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise RequestError("The tensors must be in the safetensors format, none empty.") from None
