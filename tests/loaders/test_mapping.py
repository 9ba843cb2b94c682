"""Mapped safetensors are what the library would read, and leave nothing behind."""

import json

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from graftwork.api import ConfigurationError, LoaderContext, Source
from graftwork_loaders_standard.loaders import SafetensorsLoader
from graftwork_loaders_standard.local import LocalShard, map_tensors
from graftwork_loaders_standard.ranges import list_extents, read_extents
from tests.support.leaks import blocks_left_by

BITS = {
    **{f"{kind}{bits}": bits for kind in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": bits for bits in (4, 16, 32, 64)},
    **{f"F8_{kind}": 8 for kind in ("E4M3", "E4M3FNUZ", "E5M2", "E5M2FNUZ", "E8M0")},
    "BOOL": 8,
    "BF16": 16,
    "C64": 64,
}


def write(path, entries, size):
    """Each entry is a type, a shape, a start and an end."""
    header = {
        f"t{index}": {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        for index, (dtype, shape, *offsets) in reversed(list(enumerate(entries)))
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(range(size)))
    return path


def described(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist())
        for name, tensor in tensors
    }


@pytest.mark.parametrize("dtype", BITS)
def test_every_type_is_read_at_an_odd_offset_and_empty(tmp_path, dtype):
    end = 1 + BITS[dtype]
    entries = [("U8", [], 0, 1), (dtype, [2, 4], 1, end), (dtype, [0, 2], end, end)]
    path = write(tmp_path / "file", entries, end)
    expected = described(load_file(path).items())
    assert described(map_tensors(path)) == expected
    assert described(read_extents(list_extents(LocalShard(path)))) == expected
    assert [name for name, _ in map_tensors(path)] == ["t0", "t1", "t2"]


@pytest.mark.parametrize(
    ("entries", "size", "message"),
    [
        ([("U8", [2], 1, 3)], 3, "gaps"),
        ([("U8", [2], 0, 2)], 3, "gaps"),
        ([("U8", [2], 0, 2), ("U8", [2], 3, 5)], 5, "gaps"),
        ([("U8", [2], 0, 2), ("U8", [2], 1, 3)], 3, "overlap"),
        ([("F4", [2, 3], 0, 3)], 3, "half a byte"),
        ([("F6_E2M3", [4], 0, 3)], 3, "type F6_E2M3"),
    ],
)
def test_what_the_library_refuses_is_refused(tmp_path, entries, size, message):
    path = write(tmp_path / "file", entries, size)
    with pytest.raises(SafetensorError):
        load_file(path)
    with pytest.raises(ConfigurationError, match=message):
        dict(map_tensors(path))


def test_a_tensor_outlives_its_file_and_never_changes_it(tmp_path):
    path = write(tmp_path / "file", [("U8", [3], 0, 3)], 3)
    before, [(_, tensor)] = path.read_bytes(), map_tensors(path)
    tensor += 1
    assert path.read_bytes() == before
    path.unlink()
    assert tensor.tolist() == [1, 2, 3]


def test_reading_a_checkpoint_leaks_nothing(tmp_path):
    save_file({f"t{n}": torch.ones(100) for n in range(200)}, tmp_path / "model.safetensors")
    loader = SafetensorsLoader(LoaderContext(source=Source(path=str(tmp_path))))
    assert blocks_left_by(lambda: dict(loader.tensors())) < 100
