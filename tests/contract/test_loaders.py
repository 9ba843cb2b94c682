import json

import torch
from safetensors.torch import save_file

from graftwork.testing import LoaderContract


def write_config(directory, config):
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def write_shards(directory, name, tensors, save):
    weight_map = {tensor: f"{index}-{name}" for index, tensor in enumerate(tensors)}
    for tensor, shard in weight_map.items():
        save({tensor: tensors[tensor]}, directory / shard)
    (directory / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))


class TestSafetensors(LoaderContract):
    provider = "safetensors"

    def save(self, directory, config, tensors):
        save_file(tensors, directory / "model.safetensors")
        return write_config(directory, config)


class TestShardedSafetensors(LoaderContract):
    provider = "safetensors"

    def save(self, directory, config, tensors):
        write_shards(directory, "model.safetensors", tensors, save_file)
        return write_config(directory, config)


class TestLayered(TestShardedSafetensors):
    provider = "layered"

    def test_yields_in_the_order_of_the_names(self, checkpoint, tensors):
        assert list(self.load(checkpoint)) == sorted(tensors)


class TestRemote(TestLayered):
    provider = "remote"

    def loader(self, path, **fields):
        return super().loader(f"file://{path}", **fields)


class TestShardedState(LoaderContract):
    provider = "sharded_state"

    def save(self, directory, config, tensors):
        save_file(tensors, directory / "part")
        manifest = {"version": 1, "ranks": [["part"]], "model_impl": "example"}
        (directory / "sharded_state.json").write_text(json.dumps(manifest))
        return write_config(directory, config)


class TestPt(LoaderContract):
    provider = "pt"

    def save(self, directory, config, tensors):
        torch.save(tensors, directory / "pytorch_model.bin")
        return write_config(directory, config)


class TestShardedPtFromOldTorch(LoaderContract):
    provider = "pt"

    def save(self, directory, config, tensors):
        def save(shard, path):
            torch.save(shard, path, _use_new_zipfile_serialization=False)

        write_shards(directory, "pytorch_model.bin", tensors, save)
        return write_config(directory, config)


class TestDummy(LoaderContract):
    provider = "dummy"
    reads_weights = False

    def save(self, directory, config, tensors):
        return write_config(directory, config)
