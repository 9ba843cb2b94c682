"""A KV pool in another type than the model's."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from graftwork import Engine
from graftwork.api import ConfigurationError, Provider, hookimpl
from graftwork.cli import main
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import NarrowKVReference, Reference
from tests.support.vision import VisionReference, mixed_prompts, write_vision_model

TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2, "bf16": torch.bfloat16}


@hookimpl
def graftwork_attention_backends():
    yield Provider("plain", lambda context: context.build("torch_native"))


@pytest.mark.parametrize(
    ("name", "kv_dtype", "platform", "options"),
    [
        ("llama", "fp8_e4m3", "deferred", {}),
        ("llama", "fp8_e5m2", "cpu", {"model_impl": "transformers"}),
        ("qwen2", "fp8_e5m2", "cpu", {"page_size": 4, "enable_deterministic_inference": True}),
        ("deepseek_v3", "fp8_e4m3", "cpu", {}),
    ],
)
def test_matches_transformers_when_rounded_alike(variant, name, kv_dtype, platform, options):
    path, prompts = variant(name), branching_prompts()[:5]
    with open_engine(path, platform, kv_cache_dtype=kv_dtype, **options) as (engine, _):
        check_greedy(engine, NarrowKVReference(path, TYPES[kv_dtype]), prompts, 4)
        with pytest.raises(AssertionError, match=r"logprob|Token"):
            check_greedy(engine, Reference(path), prompts, 4)


def test_values_past_the_range_saturate(tiny_llama, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "model")
    weights = load_file(path / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"] *= 1e5
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    with open_engine(str(path), "cpu", kv_cache_dtype="fp8_e5m2") as (engine, _):
        check_greedy(engine, NarrowKVReference(path, torch.float8_e5m2), branching_prompts()[:1], 4)


@pytest.mark.full
def test_images_keep_the_models_type(tmp_path):
    path = write_vision_model(tmp_path, "idefics3")
    with open_engine(path, "cpu", kv_cache_dtype="bf16", skip_tokenizer_init=False) as (engine, _):
        VisionReference(path).check(engine, mixed_prompts(), new_tokens=1, tolerance=0.1)


def test_the_pool_shrinks_with_its_type(tiny_llama):
    sizes = []
    for kv_dtype in ("auto", "bf16", "fp8_e4m3"):
        with open_engine(tiny_llama, "cpu", kv_cache_dtype=kv_dtype) as (engine, _):
            sizes.append(engine.get_server_info()["internal_states"][0]["memory_usage"]["kvcache"])
            result = engine.generate(input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 1})
            assert len(result["output_ids"]) == 1
    assert sizes == [sizes[0], sizes[0] / 2, sizes[0] / 4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_dtype": "fp4_e2m1"}, "fp4_e2m1"),
        (
            {"kv_cache_dtype": "fp8_e5m2", "decode_attention_backend": "plain"},
            "can't use kv_cache_dtype=fp8_e5m2",
        ),
        ({"max_total_tokens": 15}, "less than one page of 16"),
        ({"max_total_tokens": 31, "page_size": 32}, "less than one page of 32"),
    ],
)
def test_a_start_and_a_dry_run_refuse_alike(tiny_llama, options, cause, capsys):
    with pytest.raises(ConfigurationError, match=cause):
        Engine(model_path=tiny_llama, device="cpu", in_process=True, plugins=[__name__], **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    line = f"serve --model {tiny_llama} --device cpu --port 0 --plugins {__name__} --dry-run"
    assert main([*line.split(), *flags]) == 2
    assert cause in capsys.readouterr().err
