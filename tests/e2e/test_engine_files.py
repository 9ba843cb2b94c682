"""Checkpoints as people save, edit and damage them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from graftwork.api import Chat, ConfigurationError
from tests.support.checkpoints import edit_config
from tests.support.engines import assert_at_rest, plain_request, small_engine

TEXT_FILES = "config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"
CHAT = Chat(messages=[{"role": "user", "content": "Hi"}])


def behaviour(path, **options):
    with small_engine(path, **options) as engine:
        assert_at_rest(engine)
        return plain_request(engine), engine.tokenizer.encode_chat(CHAT)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return behaviour(tiny_llama)


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_file_saved_with_a_byte_order_mark_and_crlf(copy, expected, name):
    (copy / name).write_text((copy / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert behaviour(copy) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"vocab_size": 1,}', "line 1 column"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b'{"vocab_size": 1}', "architectures"),
        ("generation_config.json", b'{"eos_token_id": "</s>"}', "eos_token_id"),
        ("tokenizer_config.json", b"{} // note", "line 1 column"),
        ("tokenizer.json", b"", "download it again"),
        ("chat_template.jinja", "{{ messages }}".encode("utf-16"), "not UTF-8"),
        ("model.safetensors", b"version https://git-lfs\noid sha256:0\n", "git lfs pull"),
    ],
)
def test_a_bad_file_is_named(copy, name, content, message):
    (copy / name).write_bytes(content)
    with pytest.raises(ConfigurationError, match=f"{name} .*{message}"):
        small_engine(copy)


def test_a_sampling_default_that_no_request_could_use_is_dropped(copy, caplog):
    (copy / "generation_config.json").write_text('{"temperature": NaN, "top_p": 0.5, "top_k": 0}')
    with small_engine(copy) as engine:
        assert engine.model_info.sampling_defaults == {"top_p": 0.5, "top_k": -1}
    assert "temperature=nan is ignored" in caplog.text


def test_the_format_is_found_or_named(copy, expected):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    (copy / "generation_config.json").unlink()
    assert behaviour(copy) == expected
    with pytest.raises(ConfigurationError, match=r"no model\.safetensors"):
        small_engine(copy, load_format="safetensors")
    (copy / "pytorch_model.bin").unlink()
    with pytest.raises(ConfigurationError, match="holds no weights"):
        small_engine(copy)
    assert behaviour(copy, load_format="dummy")[1] == expected[1]


def test_a_pickle_with_more_than_tensors_is_not_run(copy, tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    torch.save({"lm_head.weight": Writes()}, copy / "pytorch_model.bin")
    with pytest.raises(ConfigurationError, match="more than tensors"):
        small_engine(copy, load_format="pt")
    assert not (tmp_path / "written").exists()


def test_an_index_cannot_point_outside_the_checkpoint(copy):
    shutil.move(copy / "model.safetensors", copy.parent)
    index = {"weight_map": {"lm_head.weight": "../model.safetensors"}}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ConfigurationError, match="outside the checkpoint"):
        small_engine(copy)


def test_an_unknown_quantization_is_refused(copy):
    edit_config(copy, quantization_config={"quant_method": "quark"})
    with pytest.raises(ConfigurationError, match="quark"):
        small_engine(copy)


def test_a_checkpoints_code_runs_only_when_trusted(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path)  # Also restores the path that transformers extends.
    (copy / "own.py").write_text(
        "from transformers import TokenizersBackend\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Own(TokenizersBackend): pass\n"
    )
    file = copy / "tokenizer_config.json"
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | own))
    with pytest.raises(ConfigurationError, match="trust_remote_code"):
        small_engine(copy)
    assert not (tmp_path / "ran").exists()
    behaviour(copy, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
