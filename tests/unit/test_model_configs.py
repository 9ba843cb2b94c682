"""What the engine tests can't reach with tiny checkpoints: defaults, and very long contexts."""

import copy

import msgspec
import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from graftwork.api import ModelContext
from graftwork_models_standard import (
    architectures,
    deepseek,
    gemma,
    gpt2,
    gpt_oss,
    granite,
    mixtral,
    phi3,
    qwen3_moe,
)
from graftwork_models_standard.config import parse
from graftwork_models_standard.rope import build_rotary
from tests.support.variants import LLAMA3, rope


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
@pytest.mark.parametrize("values", [{}, {"use_sliding_window": True, "num_attention_heads": 64}])
def test_omitted_keys_mean_what_they_do_in_transformers(family, values):
    ours = parse(values, getattr(architectures, f"{family}Config"))
    theirs = AutoConfig.for_model(family.lower(), **values).to_dict()
    assert ours.kv_heads == theirs["num_key_value_heads"]
    assert ours.head_size == theirs.get("head_dim", 4096 // theirs["num_attention_heads"])
    assert ours.windows() == [
        theirs.get("sliding_window") if kind == "sliding_attention" else None
        for kind in theirs.get("layer_types", ["sliding_attention"] * 32)
    ]
    for key, value in msgspec.structs.asdict(ours).items():
        if value is not None and key not in ("sliding_window", "is_causal"):
            assert value == theirs[key], key


@pytest.mark.parametrize(
    "scaling",
    [
        rope("dynamic", factor=2.0),
        rope("llama3", **LLAMA3, rope_theta=5e5, original_max_position_embeddings=8192),
        rope("yarn", factor=4.0, rope_theta=1e6, original_max_position_embeddings=32768),
    ],
)
def test_frequencies_at_full_size_are_those_for_the_context_length(scaling):
    values, length = {"max_position_embeddings": 40_000, **scaling}, 50_000
    context = ModelContext(
        config=None, context_length=length, device="cpu", dtype=torch.float32, kernels=None
    )
    cos, sin = build_rotary(context, parse(values, architectures.LlamaConfig)).table[1].chunk(2)
    theirs = AutoConfig.for_model("llama", **copy.deepcopy(values))
    compute = ROPE_INIT_FUNCTIONS[scaling["rope_parameters"]["rope_type"]]
    frequencies, scale = compute(theirs, seq_len=length)
    torch.testing.assert_close(torch.atan2(sin, cos), frequencies, rtol=1e-5, atol=0)
    assert torch.hypot(sin, cos).tolist() == pytest.approx([scale] * 64)


@pytest.mark.parametrize(
    ("model_type", "config_type"),
    [
        ("gemma2", gemma.Gemma2Config),
        ("gemma3_text", gemma.Gemma3Config),
        ("phi3", phi3.Phi3Config),
        ("gpt2", gpt2.GPT2Config),
        ("granite", granite.GraniteConfig),
        ("granitemoe", granite.GraniteMoeConfig),
        ("mixtral", mixtral.MixtralConfig),
        ("qwen3_moe", qwen3_moe.Qwen3MoeConfig),
        ("gpt_oss", gpt_oss.GptOssConfig),
        ("deepseek_v2", deepseek.DeepseekV2Config),
        ("deepseek_v3", deepseek.DeepseekV3Config),
    ],
)
def test_the_other_families_have_the_defaults_of_transformers(model_type, config_type):
    # DeepSeek V2 has no default for this one.
    values = {"num_experts_per_tok": 2} if model_type == "deepseek_v2" else {}
    ours, theirs = parse(values, config_type), AutoConfig.for_model(model_type, **values)
    for key, value in msgspec.structs.asdict(ours).items():
        if value is not None and key != "sliding_window":
            assert value == getattr(theirs, key, value), key
    if model_type != "gpt2":
        kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * len(ours.windows())
        window = getattr(theirs, "sliding_window", None)
        assert ours.windows() == [window if kind == "sliding_attention" else None for kind in kinds]
        scaling = theirs.rope_parameters.get("full_attention", theirs.rope_parameters)
        assert ours.default_rope_theta == scaling["rope_theta"]
