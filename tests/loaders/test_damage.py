"""Every loader that reads files names what is wrong with them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from graftwork.api import ConfigurationError
from tests.support.engines import small_engine
from tests.support.loading import outputs

NORM = "model.norm.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


class Checkpoint:
    """Two shards, of which `file` holds `NORM`."""

    def __init__(self, directory, load_format, server):
        self._format, self._save = load_format, torch.save if load_format == "pt" else save_file
        self.tensors = load_file(directory / "model.safetensors")
        self.tensors = {name: tensor.clone() for name, tensor in self.tensors.items()}
        self._path = f"{server.url}/{directory.name}" if load_format == "remote" else directory
        (directory / "model.safetensors").unlink()
        self.file = directory / "second-shard"
        self._save({"lm_head.weight": self.tensors.pop("lm_head.weight")}, directory / "first")
        self.save()
        if load_format == "sharded_state":
            name, index = "sharded_state.json", {"version": 1, "model_impl": "llama"}
            index["ranks"] = [["first", self.file.name]]
        else:
            name = "pytorch_model.bin" if load_format == "pt" else "model.safetensors"
            name += ".index.json"
            index = {"weight_map": {"lm_head.weight": "first", NORM: self.file.name}}
        (directory / name).write_text(json.dumps(index))

    def save(self):
        self._save(self.tensors, self.file)

    def open(self):
        return small_engine(self._path, load_format=self._format, skip_tokenizer_init=True)


@pytest.fixture(params=["safetensors", "pt", "layered", "sharded_state", "remote"])
def checkpoint(request, copy, server):
    return Checkpoint(copy, request.param, server)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with small_engine(tiny_llama, skip_tokenizer_init=True) as engine:
        return outputs(engine)


def test_a_whole_one_loads(checkpoint, expected):
    with checkpoint.open() as engine:
        assert outputs(engine) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1000], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
    ],
    ids=["cut in a tensor", "cut in the header", "empty", "pointer"],
)
def test_a_damaged_file(checkpoint, damage, message):
    checkpoint.file.write_bytes(damage(checkpoint.file.read_bytes()))
    with pytest.raises(ConfigurationError, match=f"model/second-shard is .*{message}"):
        checkpoint.open()


def test_a_missing_shard(checkpoint):
    checkpoint.file.unlink()
    with pytest.raises(ConfigurationError, match="model/second-shard is missing"):
        checkpoint.open()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"Missing: {NORM}"),
        (lambda tensors: tensors.update(stray=torch.ones(0)), "Left over: stray"),
        (lambda tensors: tensors.update({NORM: torch.ones(1)}), rf"{NORM} .* shape \(1,\)"),
    ],
    ids=["missing", "left over", "wrong shape"],
)
def test_a_tensor_that_does_not_fit(checkpoint, edit, message):
    edit(checkpoint.tensors)
    checkpoint.save()
    with pytest.raises(ConfigurationError, match=message):
        checkpoint.open()
