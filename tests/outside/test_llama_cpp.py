"""GGUF files made by llama.cpp's own converter and quantizer, and its tokenizers."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, TokenizersBackend

from graftwork import Engine
from graftwork.api import Chat
from graftwork_loaders_gguf.backends import SPLITTINGS
from graftwork_loaders_gguf.reader import read_file
from tests.support import llama_cpp
from tests.support.checkpoints import edit_weights, write_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference
from tests.support.tokenizers import load_tokenizer, write_sentencepiece

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

SHORT = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 2, 3, 5, 7, 9]}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3 | SHORT, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None, "head_dim": 32},
    "mixtral": {"num_local_experts": 4},
    "qwen2": {"rope_parameters": YARN | {"beta_fast": 8.0}, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {
        "num_hidden_layers": 7,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "phi3": {
        "pad_token_id": None,
        "sliding_window": 24,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 2,
        "rope_parameters": LONG,
    },
    "granite": {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
}


def write_source(path, family, **values):
    path.mkdir()
    write_sentencepiece(path)
    ids = {"vocab_size": 400, "bos_token_id": 1, "eos_token_id": 2}
    return write_checkpoint(path, family, tokenizer=False, **ids | values)


def cases():
    text = (llama_cpp.sources() / "models/ggml-vocab-gpt-2.gguf.inp").read_bytes().decode()
    return text.split("\n__ggml_vocab_test__\n")[:-1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_matches_its_source(family, smollm, tmp_path, caplog):
    if family == "qwen3_moe":  # The converter takes it only with a tokenizer that it recognises.
        source = write_checkpoint(tmp_path, family, False, vocab_size=49152, **FAMILIES[family])
        AutoTokenizer.from_pretrained(smollm).save_pretrained(source)
    else:
        source = write_source(tmp_path / "source", family, **FAMILIES[family])
    file = llama_cpp.convert(source, tmp_path / "model.gguf", "f32")
    with open_engine(file, "cpu", skip_tokenizer_init=False, log_level="warning") as (engine, _):
        check_greedy(engine, Reference(source), branching_prompts(), 4)
        texts = ["Hello, world! The lazy 🦜 jumps."]
        assert engine.tokenizer.encode(texts) == llama_tokenize(file, texts, tmp_path)
    assert "unknown settings" not in caplog.text


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for K-quants. Qwen3's rows are stored in their own order."""
    path = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    source = write_source(path / "source", "qwen3", **sizes)
    edit_weights(source, lambda all: {n: w / 4 if w.dim() == 2 else w for n, w in all.items()})
    return source, llama_cpp.convert(source, path / "f16.gguf", "f16")


MIXES = ("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "Q4_0", "Q5_1")


@pytest.mark.parametrize("mix", MIXES)
def test_a_quantized_file_matches_its_dequantized_weights(mix, wide, tmp_path):
    file = tmp_path / "model.gguf"
    llama_cpp.run("llama-quantize", wide[1], file, mix)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    assert mix.removesuffix("_M") in {tensor.tensor_type.name for tensor in stored.values()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)

    def dequantized(name):
        tensor = stored[names.get_name(name, (".weight",))]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    plain = shutil.copytree(wide[0], tmp_path / "plain")
    edit_weights(plain, lambda weights: {name: dequantized(name) for name in weights})
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 9, file, tmp_path / "split")
    with open_engine(str(tmp_path / "split-00001-of-00003.gguf"), "cpu") as (engine, _):
        check_greedy(engine, Reference(plain), branching_prompts(), 4)


def llama_tokenize(file, texts, directory):
    def ids(text):
        (directory / "text").write_bytes(text.encode())
        arguments = "-m", file, "-f", directory / "text", "--ids", "--no-escape", "--log-disable"
        return json.loads(llama_cpp.run("llama-tokenize", *arguments))

    return list(map(ids, texts))


@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "refact", "starcoder"]
)
def test_a_real_vocabulary_gives_its_source_tokenizers_ids(name):
    file = llama_cpp.sources() / f"models/ggml-vocab-{name}.gguf"
    lines = Path(f"{file}.out").read_text().splitlines()
    tokenizer = load_tokenizer(file, "gguf")
    batch = tokenizer.encode(cases(), add_special_tokens=False)
    assert batch == [list(map(int, line.split())) for line in lines]
    assert [tokenizer.decode(ids) for ids in batch] == cases()


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_each_pre_tokenizer_splits_as_llama_cpps_does(pre, tmp_path):
    metadata = read_file(llama_cpp.sources() / "models/ggml-vocab-llama-bpe.gguf").metadata
    kept = {key: value for key, value in metadata.items() if not key.startswith("general.")}
    file = write_gguf(tmp_path / "vocabulary.gguf", kept | {"tokenizer.ggml.pre": pre})
    texts = [" ".join([*cases(), "camelCase HTTPServer DON'T a;\n//b 12345<|eot_id|> end"])]
    assert load_tokenizer(file, "gguf").encode(texts) == llama_tokenize(file, texts, tmp_path)


@pytest.fixture(scope="module")
def smollm_bf16(smollm, tmp_path_factory):
    source = snapshot_download(smollm, allow_patterns=["model.safetensors", "*config.json", "tok*"])
    return llama_cpp.convert(source, tmp_path_factory.mktemp("smollm") / "bf16.gguf", "bf16")


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_K_M"])
def test_smollm_chats_from_one_file(mix, smollm, smollm_bf16, tmp_path):
    file = tmp_path / f"SmolLM2-135M-Instruct-{mix}.gguf"
    llama_cpp.run("llama-quantize", smollm_bf16, file, mix)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    own = TokenizersBackend.from_pretrained(smollm)  # As tokenizer.json has it.
    with Engine(model_path=str(file), device="cpu", max_total_tokens=1024) as engine:
        ids = engine.tokenizer.encode_chat(Chat(messages=messages))
        assert ids == own.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert engine.tokenizer.encode(cases()) == own(cases())["input_ids"]
        result = engine.generate(None, {"temperature": 0, "max_new_tokens": 100}, ids)
    assert "Paris" in result["text"]
    assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": own.eos_token_id}
