"""Hub ids, against a mock of the Hub on loopback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graftwork.api import Chat, Source
from graftwork_loaders_standard import hub
from tests.support.checkpoints import edit_config
from tests.support.engines import assert_at_rest, small_engine
from tests.support.hub import MAIN, V2, mock_hub

# In a process of its own, since the Hub's client reads its address as it is imported.
SCRIPT = """
import json, sys
from graftwork import Engine
from graftwork.api import Chat, ConfigurationError

for options in json.loads(sys.argv[1]):
    try:
        with Engine(device="cpu", in_process=True, **options) as engine:
            ids = engine.tokenizer.encode_chat(Chat(messages=[{"role": "user", "content": "Hi"}]))
            engine.generate(input_ids=ids, sampling_params={"max_new_tokens": 1})
            print(engine.model_info.context_length, repr(engine.tokenizer.decode(ids)))
    except ConfigurationError as error:
        print(error)
"""


@pytest.fixture
def run(tiny_llama, tmp_path):
    second = shutil.copytree(tiny_llama, tmp_path / "v2")
    edit_config(second, max_position_embeddings=99)
    (second / "chat_template.jinja").write_text("Second: {{ messages[0].content }}")
    (second / "pytorch_model.bin").write_text("never needed")

    def run(*engines, **variables):
        command = [sys.executable, "-c", SCRIPT, json.dumps(engines)]
        done = subprocess.run(command, env=env | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    with mock_hub({MAIN: Path(tiny_llama), V2: second}, tmp_path / "home") as env:
        yield run


def test_revision_and_download_dir_hold_for_weights_and_tokenizer(run, tmp_path):
    downloads = tmp_path / "downloads"
    tiny = {"model_path": "acme/tiny", "download_dir": str(downloads)}
    main, second, no_revision, no_model, gated = run(
        tiny,
        tiny | {"revision": "v2"},
        tiny | {"revision": "v3"},
        tiny | {"model_path": "acme/typo"},
        tiny | {"model_path": "acme/gated"},
    )
    assert (main, second) == (r"512 'user\nHiassistant\n'", "99 'Second: Hi'")
    assert "no branch, tag or commit 'v3'" in no_revision
    assert "neither a directory nor a model" in no_model
    assert "is gated" in gated
    fetched = {path.name for path in downloads.glob(f"*/snapshots/{V2}/*")}
    assert {"model.safetensors", "tokenizer.json"} < fetched
    assert "pytorch_model.bin" not in fetched
    assert not list((tmp_path / "home").rglob("snapshots"))


@pytest.mark.full
def test_a_draft_model_has_a_revision_of_its_own(run, tmp_path):
    def fetched(name):
        return {path.parent.name for path in (tmp_path / name).glob("*/snapshots/*/*.safetensors")}

    both = {"model_path": "acme/tiny", "speculative_draft_model_path": "acme/tiny"}
    both |= {"speculative_algorithm": "STANDALONE", "context_length": 64}
    *_, missing = run(
        both | {"speculative_draft_model_revision": "v2", "download_dir": str(tmp_path / "own")},
        both | {"revision": "v2", "download_dir": str(tmp_path / "target")},
        both | {"speculative_draft_model_revision": "v3"},
    )
    assert fetched("own") == fetched("target") == {MAIN, V2}
    assert "no branch, tag or commit 'v3'" in missing


@pytest.mark.full
def test_a_cached_model_loads_offline(run):
    tiny = {"model_path": "acme/tiny"}
    online = run(tiny)
    cached, uncached = run(tiny, tiny | {"revision": "v2"}, HF_HUB_OFFLINE="1")
    assert [cached] == online
    assert "not in the cache" in uncached


def test_a_file_that_an_outage_hides_is_named(tiny_llama, tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        raise ConnectionResetError

    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: f"{tiny_llama}/config.json")
    monkeypatch.setattr(hub, "file_exists", fail)
    repository = hub.Repository(Source(path="acme/tiny", download_dir=str(tmp_path)))
    assert not repository.has("generation_config.json")
    assert "no generation_config.json, as the Hub can't be asked" in caplog.text


def test_smollm_answers_a_chat(smollm):
    question = {"role": "user", "content": "What is the capital of France?"}
    with small_engine(smollm) as engine:
        ids = engine.tokenizer.encode_chat(Chat(messages=[question]))
        result = engine.generate(None, {"temperature": 0, "stop": "."}, ids)
        assert "Paris" in result["text"]
        assert_at_rest(engine)
