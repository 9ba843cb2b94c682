"""GGUF files written by the `gguf` library. tests/outside has those of llama.cpp's own tools."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from graftwork.api import Chat, ConfigurationError, Matrix, QuantizationContext, StoredTensor
from graftwork.registry import Setup
from graftwork.registry.loading import open_loader
from graftwork.testing import QuantizationContract, TokenizerContract
from graftwork_loaders_gguf import quantization
from graftwork_loaders_gguf.blocks import LAYOUTS
from graftwork_loaders_gguf.reader import TYPES, read_file
from tests.support.checkpoints import EOS_ID, write_checkpoint
from tests.support.engines import PLATFORMS, plain_request, small_engine
from tests.support.gguf_files import Type, byte_vocabulary, convert, write_gguf, write_rounded
from tests.support.hub import MAIN, mock_hub
from tests.support.loading import behaviour, shard
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference
from tests.support.tokenizers import SENTENCES, TEMPLATE, load_tokenizer, write_sentencepiece

PROMPTS = branching_prompts()[:3]
MIXED = {"q_proj": Type.Q4_0, "k_proj": Type.Q5_1, "v_proj": Type.F16, "o_proj": Type.BF16}


def mixed(name):
    return MIXED.get(name.split(".")[-2], Type.Q4_1 if "layers" in name else Type.Q8_0)


@pytest.fixture
def write(tiny_llama, tmp_path):
    """Writes the tiny Llama, with some keys and tensors replaced. None leaves one out."""

    def write(name="model.gguf", keys=(), tensors=(), type_of=mixed, **options):
        own_keys, own_tensors = convert(tiny_llama, type_of)
        kept = {n: t for n, t in (own_tensors | dict(tensors)).items() if t is not None}
        (tmp_path / name).parent.mkdir(exist_ok=True)
        return write_gguf(tmp_path / name, own_keys | dict(keys), kept, **options)

    return write


def config_of(path, **options):
    return open_loader(Setup({"model_path": str(path), **options}))[1].config()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LAYOUTS)
def test_random_blocks_unpack_as_the_library_unpacks_them(name, dtype, monkeypatch):
    monkeypatch.setattr(quantization, "_WEIGHTS_AT_ONCE", 768)
    weights, size = gguf.GGML_QUANT_SIZES[Type[name]]
    assert TYPES[Type[name]] == (name, weights, size)
    blocks = np.random.default_rng(0).integers(256, size=(4000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, Type[name])).max(axis=1)
    data = blocks[(largest > 1e-2) & (largest < 1e4)][:70].reshape(7, -1)
    expected = torch.from_numpy(gguf.dequantize(data, Type[name]))
    context = QuantizationContext(
        device=torch.device("cpu"),
        dtype=dtype,
        settings={"quant_method": "gguf"},
        stored={"w": StoredTensor(data.shape, name)},
    )
    recipe = quantization.GGUFQuantization(context).recipe(Matrix(name="w", shape=expected.shape))
    packed = recipe.convert(torch.from_numpy(data))
    assert packed.packing.bits == (8 if name[1] in "568" else 4)
    error = (packed.unpack() - expected).view(70, -1).abs().amax(1)
    bound = 1e-6 if dtype == torch.float32 else 3e-3
    assert (error <= bound * expected.view(70, -1).abs().amax(1)).all()


def test_a_llama_with_few_kv_heads_and_rope_freqs_matches_its_source(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    source = write_checkpoint(tmp_path / "source", rope_parameters=rope, attention_bias=True)
    reference, (keys, tensors) = Reference(source), convert(source)
    assert keys["llama.attention.head_count_kv"] < keys["llama.attention.head_count"]
    divisors = 1e4 ** -(torch.arange(8) / 8) / reference.model.model.rotary_emb.inv_freq
    tensors["rope_freqs.weight"] = divisors.numpy()
    with open_engine(write_gguf(tmp_path / "model.gguf", keys, tensors), "cpu") as (engine, _):
        check_greedy(engine, reference, PROMPTS, 3)


@pytest.mark.parametrize(
    ("family", "values", "platform"),
    [
        *(("llama", {}, platform) for platform in PLATFORMS),
        ("mixtral", {"num_local_experts": 4}, "cpu"),
        ("qwen2", {"tie_word_embeddings": True}, "cpu"),
        ("gemma2", {"head_dim": 16, "query_pre_attn_scalar": 16}, "cpu"),
    ],
)
def test_a_file_of_mixed_types_matches_its_unpacked_weights(family, values, platform, tmp_path):
    source = write_checkpoint(tmp_path / "source", family, tokenizer=False, **values)
    file = write_gguf(tmp_path / "model.gguf", *convert(source, mixed))
    reference = Reference(write_rounded(source, tmp_path / "rounded", mixed))
    with open_engine(file, platform) as (engine, _):
        check_greedy(engine, reference, PROMPTS, 3)
        info = engine.get_server_info()
    assert (info["load_format"], info["quantization"]) == ("gguf", "gguf")


def test_splits_load_from_any_of_them_or_their_directory(write, tmp_path):
    write("splits/model.gguf", split_max_tensors=8)
    (tmp_path / "splits/mmproj-f16.gguf").write_text("for images")
    with small_engine(write()) as whole, small_engine(tmp_path / "splits") as split:
        assert plain_request(split) == plain_request(whole)
        chat = Chat(messages=[{"role": "user", "content": "Hi"}])
        assert split.tokenizer.decode(split.tokenizer.encode_chat(chat)) == "user\nHiassistant\n"
    second = tmp_path / "splits/model-00002-of-00003.gguf"
    assert len(config_of(second).stored_tensors()) == 21
    shutil.copy(tmp_path / "splits/model-00001-of-00003.gguf", tmp_path / "renamed.gguf")
    with pytest.raises(ConfigurationError, match=r"renamed\.gguf is one of 3 splits"):
        config_of(tmp_path / "renamed.gguf")
    second.unlink()
    with pytest.raises(ConfigurationError, match=f"{second} is missing"):
        config_of(tmp_path / "splits")


def test_a_directory_means_its_only_model(write, tiny_llama, tmp_path):
    def chosen(path):
        return [Setup({}).choose(kind, subject=str(path)).name for kind in ("loader", "tokenizer")]

    file = write("q4.gguf")
    assert chosen(tmp_path) == chosen(shutil.copy(file, tmp_path / "sha256-0")) == ["gguf"] * 2
    shutil.copy(file, tmp_path / "q8.gguf")
    with pytest.raises(ConfigurationError, match=r"several models: q4\.gguf, q8\.gguf"):
        config_of(tmp_path)
    shutil.copy(Path(tiny_llama, "tokenizer.json"), tmp_path)
    assert chosen(tmp_path) == ["gguf", "huggingface"]
    shutil.copy(Path(tiny_llama, "model.safetensors"), tmp_path)
    assert chosen(tmp_path) == ["safetensors", "huggingface"]


FRONT_END = """
import json, sys
from graftwork.api import ConfigurationError, Source, TokenizerContext
from graftwork.registry import Setup
from graftwork.registry.loading import open_loader

setup = Setup({"model_path": sys.argv[1]})
entry = setup.choose("tokenizer", subject=sys.argv[1])
ids = setup.build(entry, TokenizerContext(source=Source(path=sys.argv[1]))).encode(["a"])
tensors = open_loader(setup)[1].config().stored_tensors()
try:
    open_loader(Setup({"model_path": "acme/tiny/typo.gguf"}))[1].config()
except ConfigurationError as error:
    print(json.dumps([ids, len(tensors), "torch" in sys.modules, str(error)]))
"""


def test_splits_on_the_hub_are_read_without_torch(write, tmp_path):
    write("Q4/model.gguf", split_max_tensors=12)
    write("other.gguf")
    with mock_hub({MAIN: tmp_path}, tmp_path / "home") as env:
        command = [sys.executable, "-c", FRONT_END, "acme/tiny/Q4/model-00001-of-00002.gguf"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    missing = "acme/tiny has no typo.gguf on the Hub."
    assert json.loads(done.stdout) == [[[256, 97]], 21, False, missing]
    assert not list((tmp_path / "home").rglob("other.gguf"))


def test_the_config_comes_from_the_file(write, caplog):
    tokens = byte_vocabulary()["tokenizer.ggml.tokens"]
    tokens[258] = "<|eot_id|>"
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eom_token_id": 7}
    keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 0, "llama.novelty": 1}
    file = write(keys=keys)
    caplog.set_level("WARNING", "graftwork")
    config = config_of(file)
    assert (config.max_length, config.eos_token_ids) == (512, (EOS_ID, 7, 258))
    assert config.sampling_defaults == {"temperature": 0.6, "top_k": -1}
    assert "novelty" in caplog.text
    longer = {"rope_scaling": {"rope_type": "yarn", "factor": 4}}
    assert config_of(file, json_model_override_args=longer).max_length == 2048


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "cut short: it ends before the tensor"),
        (lambda data: data[:1000], "cut short: its header does not end"),
        (lambda data: b"", "cut short"),
        (lambda data: b"<!DOCTYPE html>", "does not start like a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
    ],
)
def test_a_damaged_file_is_named(damage, message, write):
    file = Path(write())
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ConfigurationError, match=f"{file} .*{message}"):
        small_engine(file)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, "Missing: model.layers.1.mlp.up_proj.weight"),
        ({"blk.0.extra.weight": ones(4)}, "Left over: blk.0.extra.weight"),
        ({"blk.2.attn_q.weight": (ones(64, 64), Type.Q8_0)}, "Left over: model.layers.2"),
        ({"blk.0.attn_k.weight": ones(30, 64)}, r"0.self_attn.k_proj.weight .* \(30, 64\)"),
        ({"blk.0.attn_q.weight": (ones(64, 32), Type.Q8_0)}, r"q_proj.weight .* \(64, 32\)"),
        ({"rope_freqs.weight": ones(3)}, "rope_freqs.weight .* not 8 float32"),
        ({"output.weight": (ones(4, 256), Type.TQ2_0)}, "output.weight .* type TQ2_0"),
    ],
)
def test_a_wrong_tensor_is_named(changes, message, write):
    with pytest.raises(ConfigurationError, match=message):
        small_engine(write(tensors=changes), skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "the architecture 'mamba'"),
        ({"llama.block_count": None}, {}, "llama.block_count in .* is missing"),
        ({"llama.feed_forward_length": [96, 32]}, {}, "differs between layers"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer 'novel'.* Set tokenizer_path"),
        ({"tokenizer.ggml.model": "t5"}, {}, "'t5' tokenizer.* Set tokenizer_path"),
        ({"tokenizer.ggml.merges": ["ab c"]}, {}, "merges .* doesn't fit the tokens"),
        ({}, {"tokenizer_mode": "slow"}, "Use tokenizer_mode=auto"),
        ({}, {"quantization": "fp8"}, "already quantized with gguf"),
    ],
)
def test_what_cant_be_run_is_refused(keys, options, message, write):
    with pytest.raises(ConfigurationError, match=message):
        small_engine(write(keys=keys), **options)


def test_plain_weights_are_not_packed_as_gguf(tiny_llama):
    with pytest.raises(ConfigurationError, match="these weights are plain"):
        small_engine(tiny_llama, quantization="gguf", skip_tokenizer_init=True)


def test_a_plain_file_packs_on_load_and_pools_as_it_says(write, tiny_llama):
    file = write(keys={"llama.pooling_type": 1}, type_of=lambda name: Type.F32)
    assert behaviour(file, quantization="fp8") == behaviour(tiny_llama, quantization="fp8")
    with small_engine(file, is_embedding=True) as engine:
        vector = engine.encode("ab")["embedding"]
    states = Reference(tiny_llama).model.model(torch.tensor([[256, 97, 98]])).last_hidden_state
    assert vector == pytest.approx((states[0].sum(0) / states[0].sum(0).norm()).tolist(), abs=1e-4)


def test_tokenizer_path_stands_in_and_an_update_needs_the_same_types(write, tiny_llama):
    file = write(keys={"tokenizer.ggml.pre": "novel"})
    with small_engine(file, tokenizer_path=tiny_llama) as engine:
        assert engine.tokenizer.encode(["a"]) == [[256, 97]]
        before = plain_request(engine)
        other = write("q8.gguf", type_of=lambda name: Type.Q8_0)
        assert "quantized otherwise" in engine.update_weights_from_disk(other)[1]
        changed = write("new.gguf", tensors={"output_norm.weight": -ones(64)})
        assert engine.update_weights_from_disk(changed)[0]
        assert plain_request(engine) != before


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    from sentencepiece import SentencePieceProcessor

    directory = Path(write_sentencepiece(tmp_path_factory.mktemp("sentencepiece")))
    model = SentencePieceProcessor(model_file=str(directory / "tokenizer.model"))
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [model.id_to_piece(i) for i in range(400)],
        "tokenizer.ggml.scores": [model.get_score(i) for i in range(400)],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 141,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
        "tokenizer.chat_template.tool_use": "{{ tools[0].name }}",
    }
    return model, write_gguf(directory / "vocabulary.gguf", keys)


def test_sentencepiece_is_rebuilt_from_its_scores(sentencepiece):
    model, file = sentencepiece
    tokenizer, texts = load_tokenizer(file, "gguf"), [*SENTENCES, "  the\n thereof  🦜 "]
    assert tokenizer.encode(texts) == model.encode(texts, add_bos=True)
    chat = Chat(messages=[{"role": "user", "content": "Hi"}], tools=[{"name": "fox"}])
    assert tokenizer.encode_chat(chat) == model.encode("fox")


def test_a_sharded_state_keeps_the_weights_and_the_tokenizer(sentencepiece, tmp_path):
    source = write_checkpoint(tmp_path / "source", tokenizer=False, vocab_size=400)
    keys, tensors = convert(source, mixed)
    keys |= read_file(Path(sentencepiece[1])).metadata
    file = write_gguf(tmp_path / "model.gguf", keys, tensors)
    state, texts = shard(file, tmp_path / "state"), [*SENTENCES, " a</s>b  c"]
    assert behaviour(state) == behaviour(file)
    assert load_tokenizer(state).encode(texts) == load_tokenizer(file, "gguf").encode(texts)


class TestSentencePiece(TokenizerContract):
    provider = "gguf"

    @pytest.fixture
    def path(self, sentencepiece):
        return sentencepiece[1]


class TestByteLevel(TokenizerContract):
    provider = "gguf"

    @pytest.fixture
    def path(self, tmp_path):
        return write_gguf(tmp_path / "vocabulary.gguf", byte_vocabulary())


class TestBlocks(QuantizationContract):
    provider, settings = "gguf", {"quant_method": "gguf"}

    def store(self, name, weight):
        data = gguf.quantize(weight.numpy(), Type.Q4_1)
        return {name: torch.from_numpy(data)}, torch.from_numpy(gguf.dequantize(data, Type.Q4_1))

    def quantization(self, platform, tensors, dtype=torch.float32):
        built = super().quantization(platform, tensors, dtype)
        built.context.stored[self.matrix.name] = StoredTensor(
            tensors[self.matrix.name].shape, "Q4_1"
        )
        return built
