"""Each request of a mixed batch against PEFT's model for its adapter."""

import json
from pathlib import Path

import pytest
import torch

from graftwork_lora_torch import base_copies, paging
from tests.support.adapters import PROJECTIONS, Tuned, check_mixed, lora_paths, write_mixed
from tests.support.engines import PLATFORMS
from tests.support.parity import branching_prompts, open_engine
from tests.support.reference import LOGPROBS, Reference
from tests.support.speculation import PINNED, count_drafts

PROMPTS = branching_prompts()
ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
FAMILIES = {
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj", "o_proj", "down_proj"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj", "c_fc", "wte"], "fan_in_fan_out": True},
    "gemma3_text": {"target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"]},
    "granite": {"target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"]},
    "qwen2": {"target_modules": "all-linear"},
    "qwen3_moe": ATTENTION,
    "gpt_oss": ATTENTION,
    "deepseek_v3": {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]},
    "qwen3_5_text": {"target_modules": "all-linear"},
}
QUICK = ("phi3", "gpt2")


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_mixed_batch_matches_peft(tiny_llama, mixed, platform, monkeypatch):
    # Fewer slots than adapters, and each adapter takes several steps to arrive.
    for module in (base_copies, paging):
        monkeypatch.setattr(module, "PIECE_BYTES", 2**14)
    options = {"lora_paths": lora_paths(mixed), "max_loras_per_batch": 3}
    options |= {"chunked_prefill_size": 20, "max_running_requests": 4, "page_size": 4}
    with open_engine(tiny_llama, platform, **options) as (engine, counters):
        check_mixed(engine, mixed, PROMPTS[3:4], 5, logprob_start_len=0)
        check_mixed(engine, mixed, PROMPTS[1:2], 3)
        assert not counters or counters.overlapped_replays


def test_every_adapter_of_the_mix_matters(mixed):
    for name in filter(None, mixed):
        gap = mixed[name].logits(PROMPTS[0]) - mixed[None].logits(PROMPTS[0])
        assert gap.abs().max() > 0.2, name


def test_retracted_requests_keep_their_adapters(tiny_llama, mixed):
    options = {"max_total_tokens": 96, "page_size": 4, "schedule_conservativeness": 0}
    with open_engine(tiny_llama, "cpu", lora_paths=lora_paths(mixed), **options) as (engine, _):
        results = check_mixed(engine, mixed, PROMPTS[3:4], 30)
    assert any(result["meta_info"]["num_retractions"] for [result] in results.values())


@pytest.mark.parametrize(
    ("algorithm", "platform"),
    [
        ("STANDALONE", "cpu"),
        ("EAGLE", "cpu"),
        pytest.param("EAGLE", "deferred", marks=pytest.mark.full),
    ],
)
def test_drafts_are_verified_under_each_adapter(tiny_llama, mixed, tmp_path, algorithm, platform):
    options = PINNED | {"speculative_algorithm": algorithm, "lora_paths": lora_paths(mixed)}
    options["speculative_draft_model_path"] = tiny_llama
    if algorithm == "EAGLE":  # It borrows the embedding and the head, which have deltas.
        config = json.loads(Path(tiny_llama, "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
        options["speculative_draft_model_path"] = str(tmp_path)
        options["speculative_draft_load_format"] = "dummy"
    with open_engine(tiny_llama, platform, **options) as (engine, _):
        results = check_mixed(engine, mixed, PROMPTS[3:4], 12)
    accepted, rejected = count_drafts([result for [result] in results.values()])
    assert rejected
    assert accepted or algorithm == "EAGLE"


def test_the_prefix_cache_goes_by_an_adapters_contents(tiny_llama, mixed):
    def cached(name, stands_for, **keywords):
        prompt, params = PROMPTS[0], {"temperature": 0, "max_new_tokens": 2}
        result = engine.generate(None, params, prompt, lora_path=name, **LOGPROBS, **keywords)
        mixed[stands_for].assert_matches(prompt, result)
        return result["meta_info"]["cached_tokens"]

    paths = {"a": mixed["all"].path, "twin": mixed["all"].path}
    with open_engine(tiny_llama, "cpu", lora_paths=paths) as (engine, _):
        assert [cached(None, None), cached("a", "all"), cached("twin", "all")] == [0, 0, 48]
        assert cached("a", "all", cache_salt="other") == 0
        assert engine.unload_lora_adapter("a").success
        assert engine.load_lora_adapter("a", mixed["layer"].path).success
        assert [cached("a", "layer"), cached("a", "layer"), cached(None, None)] == [0, 48, 48]


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.full) for n in FAMILIES]
)
def test_other_families(variant, name, tmp_path):
    references = write_mixed(Reference(variant(name)), tmp_path, {"tuned": FAMILIES[name]})
    with open_engine(variant(name), "cpu", lora_paths=lora_paths(references)) as (engine, _):
        check_mixed(engine, references, PROMPTS[2:4], 3)


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_a_packed_base(tmp_path, quantization, monkeypatch):
    from graftwork.layers import Linear
    from tests.support.checkpoints import write_checkpoint

    path = write_checkpoint(tmp_path, tokenizer=False, hidden_size=128, intermediate_size=128)
    base, layers, build = Reference(path), [], Linear.__init__
    monkeypatch.setattr(
        Linear, "__init__", lambda *a, **k: (layers.append(a[0]), build(*a, **k))[1]
    )
    with open_engine(path, "cpu", quantization=quantization, enable_lora=True) as (engine, _):
        # PEFT is given the weights as the engine has rounded them.
        for layer in layers:
            parts = layer.weight.unpack().split(list(layer.sizes.values()))
            for name, part in zip(layer.sizes, parts, strict=True):
                base.model.get_submodule(name).weight.data = torch.tensor(part.numpy())
        tuned = Tuned(base, tmp_path / "adapter", target_modules=[*PROJECTIONS, "lm_head"])
        assert engine.load_lora_adapter("tuned", tuned.path).success
        check_mixed(engine, {None: base, "tuned": tuned}, PROMPTS[2:4], 3)


def test_adapters_come_back_with_released_memory(tiny_llama, mixed):
    options = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
    some = {name: mixed[name] for name in ("all", "rslora")}
    with open_engine(tiny_llama, "cpu", lora_paths=lora_paths(some), **options) as (engine, _):
        check_mixed(engine, some, PROMPTS[3:4], 2)
        engine.release_memory_occupation()
        assert engine.load_lora_adapter("layer", mixed["layer"].path).success
        late = engine.load_lora_adapter("vocabulary", mixed["vocabulary"].path)
        assert "resume_memory_occupation" in late.error_message
        engine.resume_memory_occupation()
        check_mixed(engine, some | {"layer": mixed["layer"]}, PROMPTS[3:4], 2)
