"""A damaged checkpoint is refused with a message, and never read as something else."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from graftwork.api import ConfigurationError, LoaderContext, RequestError, Source, TokenizerContext
from graftwork.registry import Setup
from graftwork_loaders_gguf.reader import read_file
from graftwork_loaders_standard.ranges import Shard, list_extents, read_extents
from graftwork_server.tensors import read_tensors
from tests.fuzz.mutations import SMALL_VALUES, spoil, spoil_data, spoil_json, trying
from tests.support.checkpoints import edit_config, write_checkpoint
from tests.support.encoders import Checkpoint
from tests.support.engines import plain_request, small_engine
from tests.support.gguf_files import convert, write_gguf
from tests.support.packers import FORMATS, write_quantized
from tests.support.quantized import WIDE

TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)}


class InMemory(Shard):
    def __init__(self, data):
        self.name, self.size, self._data = "shard", len(data), data

    def read(self, start, end):
        return self._data[start:end]

    def check_unchanged(self):
        """Bytes can't change."""


def spoilt_safetensors(rng):
    sound = safetensors.torch.save(TENSORS, {"format": "pt"})
    if rng.random() < 0.3:
        return spoil(rng, sound)
    end = 8 + int.from_bytes(sound[:8], "little")
    header = spoil_json(rng, json.loads(sound[8:end]))
    return len(header).to_bytes(8, "little") + header + sound[end:]


def stored_bytes(tensors):
    return {name: tensor.flatten().view(torch.uint8).tolist() for name, tensor in tensors}


def as_the_library_reads(data):
    """It is stricter, and also refuses gaps between tensors."""
    try:
        return {name: list(entry["data"]) for name, entry in safetensors.deserialize(data)}
    except safetensors.SafetensorError:
        return None


@pytest.fixture(scope="module")
def setup():
    return Setup({})


def open_loader(setup, name, path):
    context = LoaderContext(source=Source(path=str(path)))
    return setup.build(setup.lookup("loader", name), context)


def test_safetensors_that_are_streamed(rng):
    for _ in range(300):
        with trying(data := spoilt_safetensors(rng), ConfigurationError):
            ours = stored_bytes(read_extents(list_extents(InMemory(data))))
            assert as_the_library_reads(data) in (ours, None)


def test_safetensors_in_a_weight_update(rng):
    for _ in range(300):
        with trying(data := spoilt_safetensors(rng), RequestError):
            ours = stored_bytes(read_tensors(data))
            assert as_the_library_reads(data) in (ours, None)


def test_gguf_headers(rng, setup, tiny_llama, tmp_path):
    metadata, tensors = convert(tiny_llama)
    metadata = {key: value for key, value in metadata.items() if "token" not in key}
    metadata |= {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.token_type": [1, 3]}
    few = {name: (array[:4], kind) for name, (array, kind) in list(tensors.items())[:5]}
    sound = Path(write_gguf(tmp_path / "sound.gguf", metadata, few)).read_bytes()
    end = len(sound) - sum(array.nbytes for array, _ in few.values())
    for index in range(200):
        file = tmp_path / f"{index}.gguf"  # An earlier one may still be mapped.
        file.write_bytes((header := spoil(rng, sound[:end])) + sound[end:])
        with trying(header, ConfigurationError):
            assert all(len(tensor.data) for tensor in read_file(file).tensors.values())
            loader = open_loader(setup, "gguf", file)
            shapes = {name: each.shape for name, each in loader.config().stored_tensors().items()}
            assert {name: tensor.shape for name, tensor in loader.weights(None)} == shapes


def test_gguf_metadata(rng, setup, tiny_llama, tmp_path):
    sound, _ = convert(tiny_llama)
    sound |= {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0}
    sound |= {"general.sampling.temp": 0.5, "tokenizer.ggml.merges": ["a b"]}
    sound["tokenizer.ggml.tokens"][-1], sound["tokenizer.ggml.token_type"][-1] = "ab", 1
    values = [None, True, 0, 1, 2**32 - 1, -1.0, float("nan"), 1e38, "", "llama", [1], ["a"], [0.5]]
    for index in range(30):
        changes = {key: rng.choice(values) for key in rng.sample(sorted(sound)[1:], 2)}
        path = write_gguf(tmp_path / f"{index}.gguf", sound | changes)
        with trying(changes, ConfigurationError):
            assert open_loader(setup, "gguf", path).config().max_length > 0
        with trying(changes, ConfigurationError):
            context = TokenizerContext(source=Source(path=path))
            assert setup.build(setup.lookup("tokenizer", "gguf"), context).encode(["ab"])


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "index"])
def test_json_beside_the_weights(rng, setup, tiny_llama, tmp_path, name):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    names = safetensors.torch.load_file(folder / "model.safetensors").keys()
    if name == "index":
        (folder / "model.safetensors").rename(folder / "first")
        name, sound = "model.safetensors.index.json", {"weight_map": {"a": "first", "b": "first"}}
    else:
        sound = json.loads((folder / name).read_text())
        sound |= {"top_k": 0, "rope_scaling": {"type": "yarn", "factor": 2}}
    for _ in range(100):
        (folder / name).write_bytes(data := spoil_json(rng, sound))
        with trying(data, ConfigurationError):
            config = open_loader(setup, "safetensors", folder).config()
            assert config.stored_tensors().keys() <= names


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma3", "gpt2", "deepseek_v3"])
def test_configs_as_a_model_reads_them(rng, variant, tmp_path, family):
    """Values stay small, as a config may honestly ask for more memory than there is."""
    folder = shutil.copytree(variant(family.replace("gemma3", "gemma3_text")), tmp_path / "model")
    sound = json.loads((folder / "config.json").read_text())
    for _ in range(8):
        config = spoil_data(rng, sound, SMALL_VALUES)
        (folder / "config.json").write_text(json.dumps(config))
        changes = {
            key: config.get(key) for key in sound | config if config.get(key) != sound.get(key)
        }
        options = {"skip_tokenizer_init": True, "model_impl": family}
        with (
            trying(changes, (ConfigurationError, RequestError)),
            small_engine(folder, **options) as engine,
        ):
            assert plain_request(engine)


@pytest.mark.full
def test_quantization_configs(rng, tmp_path):
    plain = write_checkpoint(tmp_path / "plain", "llama", False, **WIDE)
    for name in rng.sample(sorted(FORMATS.keys() - {"mxfp4"}), 5):
        packed, _ = write_quantized(plain, tmp_path / name, name)
        for _ in range(6):
            edit_config(packed, quantization_config=(spoilt := spoil_data(rng, FORMATS[name][0])))
            with (
                trying(spoilt, ConfigurationError),
                small_engine(packed, skip_tokenizer_init=True) as engine,
            ):
                assert plain_request(engine)


def test_the_files_of_sentence_transformers(rng, setup, tmp_path):
    checkpoint = Checkpoint(tmp_path, "bert")
    checkpoint.add_every_module(["mean", "cls"])
    checkpoint.write("sentence_bert_config.json", {"max_seq_length": 9, "do_lower_case": False})
    files = [tmp_path / "modules.json", *sorted(tmp_path.glob("[12]_*/config.json"))]
    files.append(tmp_path / "sentence_bert_config.json")
    for file in rng.choices(files, k=200):
        sound = file.read_bytes()
        file.write_bytes(data := spoil_json(rng, json.loads(sound)))
        with trying((file, data), ConfigurationError):
            assert open_loader(setup, "safetensors", tmp_path).config().pooling()
        file.write_bytes(sound)
