"""Models with recurrent layers match transformers, however their states are moved on."""

import copy
import functools
import logging

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from graftwork.api import ConfigurationError, RequestError
from tests.support.checkpoints import TINY, edit_weights, randomize
from tests.support.engines import PLATFORMS, state
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference
from tests.support.variants import HYBRIDS

PROMPTS = branching_prompts()
DENSE = "qwen3_5_text"
# Two recurrent layers, each with three inputs of its convolution and four heads, in float32.
SLOT_BYTES = 2 * (3 * 112 + 4 * 16 * 12) * 4


@pytest.fixture(scope="module")
def reference(variant):
    return functools.cache(lambda name: Reference(variant(name)))


def everywhere(*quick):
    cases = [
        pytest.param(name, platform, marks=[] if (name, platform) in quick else pytest.mark.full)
        for name in HYBRIDS
        for platform in PLATFORMS
    ]
    return pytest.mark.parametrize(("name", "platform"), cases)


@everywhere(*((name, "cpu") for name in HYBRIDS), (DENSE, "deferred"))
def test_alone_then_batched_in_reused_rows(variant, reference, name, platform):
    options = {"max_running_requests": 4, "context_length": 192}
    with open_engine(variant(name), platform, **options) as (engine, counters):
        check_greedy(engine, reference(name), [PROMPTS[4] * 2 + PROMPTS[3]], 2, logprob_start_len=0)
        metas = check_greedy(engine, reference(name), PROMPTS, 8)
        assert not any(meta["cached_tokens"] for meta in metas)
    if counters:
        assert counters.overlapped_replays
        assert counters.padded_steps
        assert counters.interrupts


@everywhere(("qwen3_next", "cpu"))
@pytest.mark.parametrize(("chunk", "mixed"), [(2, True), (19, True), (19, False)])
def test_chunked(variant, reference, name, platform, chunk, mixed):
    options = {"chunked_prefill_size": chunk, "enable_mixed_chunk": mixed, "context_length": 64}
    prompts = [prompt[: 3 * chunk + 1] for prompt in PROMPTS[:4]]
    with open_engine(variant(name), platform, **options) as (engine, _):
        check_greedy(engine, reference(name), prompts, 6, logprob_start_len=0)


@everywhere((DENSE, "cpu"))
def test_retracted(variant, reference, name, platform):
    prompts = [prompt[-13:] for prompt in PROMPTS if len(prompt) >= 13][:3]
    pool = {"max_total_tokens": 48, "schedule_conservativeness": 0, "page_size": 4}
    with open_engine(variant(name), platform, chunked_prefill_size=16, **pool) as (engine, _):
        metas = check_greedy(engine, reference(name), prompts, 14, logprob_start_len=0)
    assert sum(meta["num_retractions"] for meta in metas)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("deferred", marks=pytest.mark.full)])
def test_a_row_after_an_early_stop_and_after_its_memory_was_lent(variant, reference, platform):
    options = {"max_running_requests": 1, "enable_memory_saver": True, "context_length": 64}
    prompts, greedy = PROMPTS[2:4], {"temperature": 0, "max_new_tokens": 6}
    with open_engine(variant(DENSE), platform, **options) as (engine, _):
        whole = engine.generate(input_ids=prompts[0], sampling_params=greedy)["output_ids"]
        # With overlap, the step after the stop is already in flight.
        stopping = [greedy | {"stop_token_ids": [whole[2]]}, greedy]
        results = engine.generate(input_ids=prompts, sampling_params=stopping, return_logprob=True)
        assert len(results[0]["output_ids"]) <= 3
        reference(DENSE).assert_matches(prompts[1], results[1])
        engine.release_memory_occupation(tags=["kv_cache"])
        engine.resume_memory_occupation()
        check_greedy(engine, reference(DENSE), prompts, 4)


@pytest.mark.parametrize("name", [DENSE, pytest.param("qwen3_5_moe_text", marks=pytest.mark.full)])
def test_the_text_of_a_multimodal_checkpoint(tmp_path, name):
    text = copy.deepcopy(TINY | HYBRIDS[name] | {"tie_word_embeddings": False})
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": TINY["hidden_size"], "num_position_embeddings": 4}
    config = AutoConfig.for_model(
        name.removesuffix("_text"), text_config=text, vision_config=vision
    )
    model = AutoModelForImageTextToText.from_config(config)
    randomize(model, seed=0)
    model.save_pretrained(tmp_path)
    expected = Reference(tmp_path)
    expected.model = model.eval()
    edit_weights(tmp_path, lambda _: model.state_dict() | {"mtp.fc.weight": torch.ones(4)})
    stored = load_file(tmp_path / "model.safetensors")
    assert {"model.language_model.norm.weight", "model.visual.pos_embed.weight"} <= set(stored)
    with open_engine(str(tmp_path), "cpu") as (engine, _):
        check_greedy(engine, expected, PROMPTS[:2], 4, logprob_start_len=0)
        with pytest.raises(RequestError, match="image_data"):
            engine.generate(input_ids=[1, 2], image_data="cat.png")


@pytest.mark.parametrize("name", ["qwen3_next"])
def test_dummy_weights_run_and_a_trainer_replaces_them(variant, reference, name):
    with open_engine(variant(name), "cpu", load_format="dummy") as (engine, _):
        result = engine.generate(
            input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 2}, return_logprob=True
        )
        assert all(-20 < entry[0] < 0 for entry in result["meta_info"]["output_token_logprobs"])
        weights = [*reference(name).model.state_dict().items()]
        success, message = engine.update_weights_from_tensor(weights)
        assert success, message
        check_greedy(engine, reference(name), PROMPTS[:2], 3)


def test_embeddings_in_chunks(variant, reference):
    with open_engine(variant(DENSE), "cpu", is_embedding=True, chunked_prefill_size=9) as (e, _):
        results = e.encode(input_ids=PROMPTS[:2])
    for prompt, result in zip(PROMPTS, results, strict=False):
        last = reference(DENSE).model.model(torch.tensor([prompt])).last_hidden_state[0, -1]
        assert torch.cosine_similarity(torch.tensor(result["embedding"]), last, dim=0) > 0.9999


def test_states_are_counted_and_prefix_reuse_is_off(variant, reference, caplog):
    options = {"max_mamba_cache_size": 3, "mamba_ssm_dtype": "float16", "log_level": "info"}
    with (
        caplog.at_level(logging.INFO, "graftwork"),
        open_engine(variant(DENSE), "cpu", **options) as (engine, _),
    ):
        info, usage = engine.get_server_info(), state(engine)["memory_usage"]
        check_greedy(engine, reference(DENSE), PROMPTS[:4], 3, tolerance=0.05)
    assert (info["max_running_requests"], info["cache_backend"]) == (3, "none")
    assert usage["recurrent_state"] * 2**30 == 4 * (SLOT_BYTES - 2 * 4 * 16 * 12 * 2)
    assert "no prefix is reused" in caplog.text


def test_memory_decides_how_many_requests_run(variant, reference, monkeypatch):
    kv_budget = "graftwork_hardware_cpu.platform.CpuPlatform.kv_budget"
    monkeypatch.setattr(kv_budget, lambda *_: 20 * SLOT_BYTES)
    with open_engine(variant(DENSE), "cpu", mamba_full_memory_ratio=0.25) as (engine, _):
        assert engine.get_server_info()["max_running_requests"] == 3
        usage = state(engine)["memory_usage"]
        assert 19 < (usage["kvcache"] + usage["recurrent_state"]) * 2**30 / SLOT_BYTES <= 20
        check_greedy(engine, reference(DENSE), PROMPTS[:5], 3)
    with (
        pytest.raises(ConfigurationError, match=r"state for 19 running .* max_running_requests"),
        open_engine(variant(DENSE), "cpu", max_running_requests=19),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"cache_backend": "radix"}, "radix.*recurrent layers"),
        ({"enable_deterministic_inference": True}, "isn't deterministic"),
        *(
            ({"json_model_override_args": {key: value}}, key)
            for key, value in [
                ("hidden_act", "gelu"),
                ("linear_num_value_heads", 3),
                ("linear_conv_kernel_dim", 1),
                ("attn_output_gate", False),
                ("layer_types", ["linear_attention"]),
            ]
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(variant, options, complaint):
    with (
        pytest.raises(ConfigurationError, match=complaint),
        open_engine(variant(DENSE), "cpu", **options),
    ):
        pass
