"""What is loaded, what is refused, and how."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from graftwork.api import ConfigurationError, RequestError
from graftwork_lora_torch.files import open_adapter
from graftwork_lora_torch.reading import Reader
from tests.support.adapters import Tuned, altered, check_mixed
from tests.support.engines import GREEDY, PROMPT, assert_at_rest, small_engine
from tests.support.leaks import blocks_left_by

Q = "base_model.model.model.layers.0.self_attn.q_proj"
HEAD = "base_model.model.lm_head.base_layer.weight"


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with small_engine(tiny_llama, enable_lora=True, max_lora_rank=16) as engine:
        yield engine
        assert_at_rest(engine)


def refusal(engine, path):
    result = engine.load_lora_adapter("bad", path)
    assert (result.success, result.loaded_adapters) == (False, {})
    return result.error_message


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, ["use_dora", "lora_magnitude_vector"]),
        ({"modules_to_save": ["lm_head"]}, ["modules_to_save", "Left over", "lm_head.weight"]),
        ({"lora_bias": True}, ["lora_bias", "lora_B.bias"]),
        ({"bias": "all"}, ["bias=all"]),
        ({"trainable_token_indices": [3]}, ["trainable_token_indices"]),
        ({"init_lora_weights": "pissa"}, ["init_lora_weights=pissa"]),
        ({"init_lora_weights": "olora"}, ["init_lora_weights=olora"]),
        ({"layer_replication": [(0, 2), (1, 2)]}, ["layer_replication", "layers.2"]),
        ({"r": 17}, ["rank 17", "max_lora_rank"]),
    ],
)
def test_what_peft_would_compute_otherwise_is_refused(engine, mixed, tmp_path, config, named):
    message = refusal(
        engine, Tuned(mixed[None], tmp_path, target_modules=["q_proj"], **config).path
    )
    assert [words for words in named if words not in message] == []


@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora"])
def test_a_start_that_leaves_the_base_alone_is_served(engine, mixed, tmp_path, start):
    tuned = Tuned(mixed[None], tmp_path, target_modules=["v_proj"], init_lora_weights=start)
    assert engine.load_lora_adapter("a", tuned.path).error_message == ""
    check_mixed(engine, {"a": tuned}, [PROMPT], 2)
    assert engine.unload_lora_adapter("a").success


def changed(name, change):
    return {"tensors": lambda stored: stored | {name: change(stored[name])}}


def renamed(old, new):
    return {"tensors": lambda stored: {k.replace(old, new): t for k, t in stored.items()}}


@pytest.mark.parametrize(
    ("source", "changes", "words"),
    [
        ("all", renamed("model.layers", "backbone.blocks"), "Left over: base_model.model.backbone"),
        (
            "all",
            renamed("1.mlp.up_proj", "1.mlp.experts.0.up_proj"),
            "mlp.experts.0.up_proj.lora_A",
        ),
        ("all", {"layers_to_transform": [1]}, "Left over: base_model.model.model.layers.0"),
        ("all", {"exclude_modules": ["v_proj"]}, "v_proj.lora_A"),
        (
            "all",
            {"tensors": lambda s: {k: s[k] for k in s if k != f"{Q}.lora_B.weight"}},
            "only one",
        ),
        ("all", {"tensors": lambda stored: {}}, "must change this model"),
        ("all", changed(f"{Q}.lora_A.weight", lambda t: t[:, :32]), "(8, 32)"),
        ("all", changed(f"{Q}.lora_A.weight", lambda t: t / 0), "not finite"),
        ("all", {"r": 4}, "its config"),
        ("all", {"r": "many"}, "$.r"),
        ("all", {"rank_pattern": {"(": 8}}, "unterminated"),
        ("all", {"peft_type": "IA3"}, "IA3"),
        ("all", {"a_later_variant": {"on": 1}}, "a_later_variant"),
        ("all", {"kasa_config": {}}, "kasa_config"),
        ("all", {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ("all", {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ("vocabulary", changed(HEAD, lambda t: torch.cat([t, t[:2]])), "added tokens"),
        ("vocabulary", changed(HEAD, lambda t: torch.cat([t[:-1], t[:1]])), "differs from"),
        ("vocabulary", {"ensure_weight_tying": True}, "ensure_weight_tying"),
    ],
)
def test_files_that_do_not_fit_are_refused(engine, mixed, tmp_path, source, changes, words):
    assert words in refusal(engine, altered(mixed[source].path, tmp_path, **changes))


def test_missing_and_broken_files_are_refused(engine, mixed, tmp_path):
    assert "no such directory" in refusal(engine, tmp_path / "absent")
    assert "adapter_config.json" in refusal(engine, tmp_path)
    weights = Path(altered(mixed["all"].path, tmp_path), "adapter_model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert str(tmp_path) in refusal(engine, tmp_path)
    assert "lora_path is invalid" in refusal(engine, 7)


def test_a_refusal_names_the_usual_slips(engine, mixed, tmp_path):
    folder = Path(altered(mixed["all"].path, tmp_path / "checkpoint-500"))
    assert f"such as {folder}." in refusal(engine, tmp_path)
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        weights = folder / name
        weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
        assert f"{name} is a Git LFS pointer" in refusal(engine, folder)
        for content in (b"", b"<html>Sign in</html>"):
            weights.write_bytes(content)
            assert f"{name} is damaged" in refusal(engine, folder)
        for content in ({"epoch": 3, "state_dict": {}}, torch.nn.Linear(1, 1)):
            torch.save(content, weights)
            assert "holds more than named tensors" in refusal(engine, folder)
        weights.unlink()


def test_a_file_that_cannot_be_mapped_is_not_called_damaged(engine, mixed, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("Cannot allocate memory")

    monkeypatch.setattr(torch.UntypedStorage, "from_file", fail)
    assert "can't be mapped: Cannot allocate memory" in refusal(engine, mixed["all"].path)


def test_opening_an_adapter_leaks_nothing(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    tensors = {f"t{n}": torch.ones(100) for n in range(200)}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert blocks_left_by(lambda: open_adapter(tmp_path)) < 100


def test_an_older_format_and_a_byte_order_mark_are_read(engine, mixed, tmp_path):
    source, folder = Path(mixed["all"].path), tmp_path / "my adapter=é"
    folder.mkdir()
    torch.save(load_file(source / "adapter_model.safetensors"), folder / "adapter_model.bin")
    config = (source / "adapter_config.json").read_text()
    (folder / "adapter_config.json").write_text(config, "utf-8-sig", newline="\r\n")
    assert engine.load_lora_adapter("é: 1", folder).loaded_adapters == {"é: 1": str(folder)}
    check_mixed(engine, {"é: 1": mixed["all"]}, [PROMPT], 2)
    assert "already" in engine.load_lora_adapter("é: 1", folder).error_message
    assert engine.unload_lora_adapter("é: 1").loaded_adapters == {}
    assert "No LoRA adapter named" in engine.unload_lora_adapter("é: 1").error_message
    with pytest.raises(RequestError, match="No LoRA adapter named 'é: 1'"):
        engine.generate(input_ids=[PROMPT] * 2, sampling_params=GREEDY, lora_path=[None, "é: 1"])


def test_notes_of_trainers_and_untrained_modules_change_nothing(engine, mixed, tmp_path):
    def with_tower(b):
        prefix = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
        tower = {f"{prefix}.lora_A.weight": torch.ones(8, 4), f"{prefix}.lora_B.weight": b}
        return altered(mixed["all"].path, tmp_path, lambda stored: stored | tower, **notes)

    notes = {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True}
    notes |= {"merge_weights": True, "corda_config": {"corda_method": "ipm"}}
    assert "vision_tower" in refusal(engine, with_tower(torch.eye(4, 8)))
    assert engine.load_lora_adapter("a", with_tower(torch.zeros(4, 8))).error_message == ""
    check_mixed(engine, {"a": mixed["all"]}, [PROMPT], 2)
    assert engine.unload_lora_adapter("a").success


@pytest.mark.parametrize("name", ["", " a", "a\nb", "\ud800", "a" * 1025])
def test_a_name_that_requests_could_not_give_is_refused(engine, mixed, name):
    result = engine.load_lora_adapter(name, mixed["all"].path)
    assert (result.loaded_adapters, "lora_name" in result.error_message) == ({}, True)


def test_each_form_of_lora_paths(tiny_llama, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cached, commit = tmp_path / "models--acme--tuned", "a" * 40
    shutil.copytree(mixed["layer"].path, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    path = mixed["all"].path
    pinned = {"lora_name": "c", "lora_path": path, "pinned": True}
    forms = [path, f"b={path}", json.dumps(pinned), {"lora_name": "d", "lora_path": Path(path)}]
    options = {"max_device_loras": 2, "download_dir": str(tmp_path)}
    with small_engine(tiny_llama, lora_paths=[*forms, "hub=acme/tuned"], **options) as engine:
        assert list(engine.list_lora_adapters()) == [path, "b", "c", "d", "hub"]
        check_mixed(engine, {path: mixed["all"], "hub": mixed["layer"]}, [PROMPT], 2)
        assert "At most 1" in engine.load_lora_adapter("e", path, pinned=True).error_message
        assert "which is 8" in engine.load_lora_adapter("e", mixed["rslora"].path).error_message


def test_lora_target_modules_bounds_adapters(tiny_llama, mixed):
    options = {"lora_paths": {"rslora": mixed["rslora"].path}, "lora_target_modules": ["qkv_proj"]}
    with small_engine(tiny_llama, **options) as engine:
        check_mixed(engine, {"rslora": mixed["rslora"]}, [PROMPT], 2)
        refused = engine.load_lora_adapter("all", mixed["all"].path)
        assert "o_proj. Add that to lora_target_modules" in refused.error_message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model_impl": "transformers"}, "transformers.* takes no LoRA adapters"),
        ({"is_embedding": True}, "when it embeds"),
        ({"enable_deterministic_inference": True}, "LoRA backend.* isn't deterministic"),
        ({"lora_target_modules": ["q_prj"]}, "q_prj.*q_proj"),
        ({"max_loaded_loras": 2}, "at least max_loras_per_batch"),
        ({"lora_paths": ["a=/absent"]}, "/absent can't be loaded"),
        ({"lora_paths": ['{"name": "a"}']}, "NAME=PATH"),
        ({"lora_paths": ["a=b"], "enable_lora": False}, "turned off"),
        ({"lora_backend": "csgmv"}, "need a GPU"),
    ],
)
def test_a_start_is_refused(tiny_llama, options, words):
    with pytest.raises(ConfigurationError, match=words):
        small_engine(tiny_llama, skip_tokenizer_init=True, **{"enable_lora": True} | options)


def test_a_weight_that_is_read_raw_takes_no_adapter(variant, tmp_path):
    from tests.support.reference import Reference

    path = variant("deepseek_v3")
    tuned = Tuned(Reference(path), tmp_path, target_modules=["kv_b_proj"])
    with pytest.raises(ConfigurationError, match=r"Left over: .*kv_b_proj.*latent"):
        small_engine(path, skip_tokenizer_init=True, lora_paths=[tuned.path])


def test_an_engine_without_lora_says_so(tiny_llama, mixed):
    with small_engine(tiny_llama, skip_tokenizer_init=True) as engine:
        assert "enable_lora" in refusal(engine, mixed["all"].path)


def test_a_load_that_hangs_is_given_up_and_frees_its_name(tiny_llama, mixed, monkeypatch):
    unstuck, path = threading.Event(), next(tuned.path for name, tuned in mixed.items() if name)
    with small_engine(tiny_llama, enable_lora=True, lora_load_timeout=0.05) as engine:
        monkeypatch.setattr(Reader, "read", lambda *_: unstuck.wait(60))
        try:
            for _ in range(2):
                assert "lora_load_timeout (0.05 s)" in refusal(engine, path)
        finally:
            unstuck.set()
        assert engine.generate(None, GREEDY, PROMPT)["output_ids"]
