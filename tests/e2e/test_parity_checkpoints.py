"""Checkpoints as older tools wrote them, and configs that must be refused."""

import pytest
import torch
from safetensors.torch import load_file

from graftwork.api import ConfigurationError
from tests.support.checkpoints import edit_config, edit_weights, write_checkpoint
from tests.support.parity import assert_serves, open_engine
from tests.support.reference import Reference
from tests.support.variants import LLAMA3, SLIDING_FIRST, longrope, rope


@pytest.mark.parametrize(
    "values",
    [
        {"rope_theta": 300, "rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_theta": 300.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 32},
    ],
)
def test_the_older_spelling_of_rope(copy_of, values):
    path = copy_of("llama")
    edit_config(path, drop=["rope_parameters"], **values)
    assert_serves(path, Reference(path))


def test_overriding_the_scaling_keeps_the_base(variant):
    scaling = {"rope_scaling": {"type": "linear", "factor": 3.0}}
    reference = Reference(variant("llama-linear"))
    assert_serves(variant("llama-dynamic"), reference, json_model_override_args=scaling)


def test_a_shadowed_base_is_reported(variant, caplog):
    path = variant("llama")
    assert_serves(path, Reference(path), json_model_override_args={"rope_theta": 5.0})
    assert "rope_theta has no effect" in caplog.text


def test_longrope_uses_its_short_factors_in_a_short_context(tmp_path):
    path = write_checkpoint(tmp_path, **longrope(original_max_position_embeddings=64))
    assert_serves(path, Reference(path), context_length=64)


def test_a_tied_head_stored_twice_and_rotary_buffers_are_skipped(copy_of):
    path = copy_of("qwen2")
    reference = Reference(path)
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_weights(path, lambda w: w | buffer | {"lm_head.weight": w["model.embed_tokens.weight"]})
    assert_serves(path, reference)


def test_a_base_model_without_the_prefix(variant, tmp_path):
    reference = Reference(variant("qwen2"))
    reference.model.model.save_pretrained(tmp_path)
    assert "norm.weight" in load_file(tmp_path / "model.safetensors")
    assert_serves(str(tmp_path), reference)


@pytest.mark.parametrize(
    ("name", "values", "key"),
    [
        ("llama", {"hidden_act": "relu2"}, "hidden_act"),
        ("llama", {"hidden_size": "64"}, "hidden_size"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"head_dim": 15}, "head_dim"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", rope("proportional"), "rope_type"),
        ("llama", rope("linear"), "factor"),
        ("llama", rope("default", rope_theta=-1), "rope_theta"),
        ("llama", rope("yarn", factor=2, rope_theta=1), "rope_theta"),
        ("llama", rope("llama3", factor=8), "low_freq_factor"),
        ("llama", rope("longrope", short_factor=[1], long_factor=[1]), "short_factor"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "rope_parameters"),
        ("qwen3", SLIDING_FIRST, "sliding_window"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_key(variant, name, values, key):
    with (
        pytest.raises(ConfigurationError, match=key),
        open_engine(variant(name), "cpu", json_model_override_args=values),
    ):
        pass
