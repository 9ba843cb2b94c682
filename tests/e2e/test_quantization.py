"""Engines with packed weights. tests/outside/test_packers.py has the real packers' checkpoints."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from graftwork.api import ConfigurationError
from tests.support.checkpoints import edit_config, edit_weights, write_checkpoint
from tests.support.engines import GREEDY, PROMPT, small_engine, state
from tests.support.loading import shard
from tests.support.packers import (
    E4M3,
    FORMATS,
    PROJECTIONS,
    compressed,
    eight_bits,
    method,
    write_quantized,
)
from tests.support.parity import open_engine
from tests.support.quantized import MODELS, assert_serves_packed

UP = "model.layers.1.mlp.up_proj"
full = functools.partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @functools.cache
    def write(model="llama", seed=0):
        directory = tmp_path_factory.mktemp(model)
        return write_checkpoint(directory, model, False, seed=seed, **MODELS[model])

    return write


@pytest.fixture(scope="module")
def quantized(plain, tmp_path_factory):
    @functools.cache
    def write(name, model="llama", seed=0, pattern=PROJECTIONS):
        return write_quantized(plain(model, seed), tmp_path_factory.mktemp(name), name, pattern)

    return write


@pytest.fixture
def copy_of(quantized, tmp_path):
    return lambda name: str(shutil.copytree(quantized(name)[0], tmp_path / name))


def start(path, **options):
    return small_engine(path, skip_tokenizer_init=True, **options)


def weights_of(path):
    return load_file(Path(path, "model.safetensors"))


def logprobs(engine):
    keywords = {"return_logprob": True, "logprob_start_len": 0}
    result = engine.generate(input_ids=PROMPT * 4, sampling_params=GREEDY, **keywords)
    return torch.tensor([entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]])


def weight_memory(engine):
    return state(engine)["memory_usage"]["weight"]


def assert_refused(path, complaint, **options):
    with pytest.raises(ConfigurationError, match=complaint):
        start(path, **options).shutdown()


@pytest.mark.parametrize(
    ("name", "model", "platform"),
    [
        ("gptq-reordered", "qwen2", "deferred"),
        ("fp8-blocks", "deepseek_v3", "cpu"),
        ("mxfp4", "gpt_oss", "cpu"),
        ("modelopt-int4-awq", "mixtral", "cpu"),
        full("modelopt-nvfp4", "mixtral", "deferred"),
        *(full(name, "llama", "deferred") for name in FORMATS if name != "mxfp4"),
        *(
            full(name, "qwen3_moe", "cpu")
            for name in FORMATS
            if name != "mxfp4" and "reordered" not in name
        ),
        full("mxfp4", "gpt_oss", "deferred"),
    ],
)
def test_a_checkpoint_needs_no_flag(quantized, name, model, platform):
    packed, unpacked = quantized(name, model)
    with open_engine(packed, platform) as (engine, _):
        assert_serves_packed(engine, unpacked)


@pytest.mark.parametrize("name", ["compressed-int4", full("fp8-rows"), full("modelopt-nvfp4")])
def test_the_head_the_embedding_and_routers_may_be_quantized(quantized, name):
    packed, unpacked = quantized(name, "qwen3_moe", pattern=r"(proj|gate|head|tokens)\.weight$")
    with start(packed) as engine:
        assert_serves_packed(engine, unpacked)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("qwen3_next", "fp8-blocks"),
        full("qwen3_5_moe_text", "compressed-int4"),
        full("gemma3_text", "compressed-fp8"),
        full("phi3", "gptq"),
        full("phi3", "modelopt-int4-awq"),
    ],
)
def test_other_architectures_answer_as_if_dequantized(variant, tmp_path, model, name):
    packed, unpacked = write_quantized(variant(model), tmp_path, name, r"proj\w*\.weight$")
    with start(packed) as engine, start(unpacked) as reference:
        torch.testing.assert_close(logprobs(engine), logprobs(reference), atol=2e-3, rtol=0)
        assert weight_memory(engine) < weight_memory(reference)


def test_a_quantized_head_is_skipped_when_embedding(quantized):
    vectors = []
    for path in quantized("fp8-rows", pattern=r"(proj|head)\.weight$"):
        with start(path, is_embedding=True) as engine:
            vectors.append(torch.tensor(engine.encode(input_ids=PROMPT)["embedding"]))
    torch.testing.assert_close(*vectors, atol=1e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gptq-reordered", "modelopt-nvfp4"])
def test_a_packed_checkpoint_can_be_sharded(quantized, tmp_path, name):
    packed, unpacked = quantized(name)
    with start(shard(packed, tmp_path / "state", "--skip-tokenizer-init")) as engine:
        assert_serves_packed(engine, unpacked)


def test_some_layers_may_stay_plain(quantized):
    packed, unpacked = quantized("awq", pattern=r"(mlp.*|[qv]_proj)\.weight$")
    with start(packed, quantization="awq_marlin") as engine:
        assert engine.get_server_info()["quantization"] == "awq"
        assert_serves_packed(engine, unpacked)


@pytest.mark.full
def test_reordered_experts_are_unpacked(quantized):
    packed, unpacked = quantized("gptq-reordered", "mixtral")
    with start(packed) as engine, start(unpacked) as reference:
        torch.testing.assert_close(logprobs(engine), logprobs(reference), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        full("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        full("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(quantized, copy_of, name, file, settings):
    path = copy_of(name)
    edit_config(path, drop=["quantization_config"])
    Path(path, file).write_text(json.dumps(settings))
    with start(path) as engine:
        assert_serves_packed(engine, quantized(name)[1])


@pytest.mark.parametrize("extra", [{}, full({"quant_method": "modelopt"})])
def test_modelopts_settings_may_be_nested_in_the_config(quantized, copy_of, extra):
    path = copy_of("modelopt-fp8")
    edit_config(path, quantization_config={"quantization": {"quant_algo": "FP8"}} | extra)
    with start(path) as engine:
        assert_serves_packed(engine, quantized("modelopt-fp8")[1])


@pytest.mark.parametrize(
    ("stem", "stated"), [("gptq_model-4bit-32g", None), full("own-name", "own-name")]
)
def test_auto_gptq_names_the_file_after_its_settings(quantized, copy_of, stem, stated):
    path = Path(copy_of("gptq"))
    settings = {"bits": 4, "group_size": 32, "sym": False, "model_file_base_name": stated}
    (path / "quantize_config.json").write_text(json.dumps(settings))
    (path / "model.safetensors").rename(path / f"{stem}.safetensors")
    with start(path) as engine:
        assert_serves_packed(engine, quantized("gptq")[1])


def test_sglangs_names_for_eight_bit_checkpoints(quantized, copy_of):
    undescribed = copy_of("int8")
    edit_config(undescribed, drop=["quantization_config"])
    assert_refused(undescribed, r"Left over: \S+weight_scale")
    with start(undescribed, quantization="w8a8_int8") as engine:
        assert_serves_packed(engine, quantized("int8")[1])
    packed, unpacked = quantized("compressed-fp8")
    with start(packed, quantization="w8a8_fp8") as engine:
        assert_serves_packed(engine, unpacked)


def test_a_packers_idle_bias_and_kv_scales_are_skipped(quantized, copy_of):
    path, idle = copy_of("gptq"), {f"{UP}.bias": torch.zeros(256)}
    scales = "self_attn.k_proj.k_scale", "self_attn.k_proj.k_bias", "mlp.down_proj_activation_scale"
    idle |= {f"model.layers.0.{name}": torch.tensor(2.0) for name in scales}
    edit_weights(path, lambda weights: weights | idle)
    with start(path) as engine:
        assert_serves_packed(engine, quantized("gptq")[1])


def without(name):
    return lambda weights: {key: tensor for key, tensor in weights.items() if key != f"{UP}.{name}"}


def changing(name, change):
    return lambda weights: weights | {f"{UP}.{name}": change(weights.get(f"{UP}.{name}"))}


@pytest.mark.parametrize(
    ("name", "edit", "complaint"),
    [
        ("gptq", without("qzeros"), "qzeros is missing"),
        ("gptq-reordered", without("g_idx"), "g_idx is missing"),
        ("awq", without("qweight"), "qweight is missing"),
        ("fp8-blocks", without("weight_scale_inv"), "weight_scale_inv is missing"),
        ("compressed-int4", without("weight_zero_point"), "weight_zero_point is missing"),
        ("modelopt-nvfp4", without("weight_scale_2"), "weight_scale_2 is missing"),
        ("gptq", changing("scales", lambda t: t[:2]), r"scales .* shape \(2, 256\)"),
        ("fp8-rows", changing("weight_scale", lambda t: t[:7]), r"weight_scale .* shape \(7, 1\)"),
        (
            "fp8-rows",
            changing("weight", lambda t: t.to(torch.float8_e5m2)),
            "weight is float8_e5m2",
        ),
        ("gptq", changing("g_idx", lambda t: t.flip(0)), "weight doesn't fit.*desc_act"),
        ("gptq-symmetric", changing("qzeros", lambda t: t - 1), "weight are off centre"),
        ("gptq", changing("bias", lambda _: torch.ones(256)), "bias"),
        ("modelopt-nvfp4", changing("pre_quant_scale", lambda _: torch.ones(128)), "pre_quant"),
        ("modelopt-int4-awq", changing("pre_quant_scale", lambda _: torch.ones(7)), r"pre.*\(7,\)"),
    ],
)
def test_a_bad_tensor_is_named(copy_of, name, edit, complaint):
    path = copy_of(name)
    edit_weights(path, edit)
    assert_refused(path, f"{UP}.{complaint}")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (method("awq", version="gemv"), "version=gemv.*GEMM"),
        (method("awq", bits=3), r"\$.bits"),
        (method("gptq", bits=4, checkpoint_format="marlin"), "checkpoint_format=marlin"),
        (method("gptq", bits=4, adapter={"name": "lora"}), "adapter="),
        (method("auto-round", bits=4, data_type="mx_fp"), "data_type=mx_fp.*llm_compressor"),
        (method("fp8", fmt="e5m2"), r"\$.fmt"),
        (method("modelopt", quant_algo="NVFP4_SVD"), "quant_algo=NVFP4_SVD"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"format": "marlin-24"}, "format=marlin-24"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(plain, settings, complaint):
    assert_refused(plain(), complaint, json_model_override_args={"quantization_config": settings})


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        (None, {"quantization": "gptq_marlin"}, "no quantization_config.*int4"),
        (None, {"modelopt_quant": "int4_awq"}, "calibration.*pip install.*ahead of time"),
        (None, {"modelopt_quant": "int4_awq", "load_format": "dummy"}, "disagree"),
        (None, {"load_format": "modelopt"}, "needs a modelopt_quant"),
        ("modelopt-nvfp4", {"modelopt_quant": "nvfp4_awq"}, "already quantized as NVFP4"),
        ("modelopt-int4-awq", {"modelopt_quant": "nvfp4"}, "already quantized as W4A16_AWQ"),
        ("modelopt-int4-awq", {"enable_lora": True}, "no LoRA adapter fits.*merge"),
        (None, {"modelopt_quant": "fp8", "quantization": "int4"}, "disagree"),
        ("awq", {"quantization": "fp8"}, "already quantized with awq"),
        ("compressed-int4", {"quantization": "w8a8_int8"}, "already quantized"),
        ("modelopt-nvfp4", {"quantization": "modelopt_fp8"}, "already quantized as NVFP4"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused(plain, quantized, name, options, complaint):
    assert_refused(quantized(name)[0] if name else plain(), complaint, **options)


def test_a_model_that_cannot_be_packed_is_refused(plain):
    sizes = {"hidden_size": 40, "intermediate_size": 72, "head_dim": 10}
    assert_refused(plain(), "can pack none", quantization="fp8", json_model_override_args=sizes)


def rounded_by_rows(weights, dtype):
    for name, weight in weights.items():
        is_stack = name.endswith("_proj")
        if is_stack or (re.search(PROJECTIONS, name) and "kv_b" not in name):
            rows = weight.mT.flatten(0, 1) if is_stack else weight
            if rows.shape[1] % 32 == 0:
                _, rows = eight_bits(name, rows, dtype)
                weight = rows.view(weight.mT.shape).mT.contiguous() if is_stack else rows
        yield name, weight


@pytest.mark.parametrize(
    ("model", "quantization", "dtype"),
    [
        ("gpt_oss", "fp8", E4M3),
        full("mixtral", "w8a8_int8", torch.int8),
        full("deepseek_v3", "fp8", E4M3),
    ],
)
def test_packing_on_load_and_plain_updates(plain, tmp_path, model, quantization, dtype):
    rounded = shutil.copytree(plain(model), tmp_path / "rounded")
    edit_weights(rounded, lambda weights: dict(rounded_by_rows(weights, dtype)))
    with start(plain(model), quantization=quantization) as engine:
        assert_serves_packed(engine, rounded)
        assert engine.update_weights_from_disk(plain(model, seed=1))[0]
        other = logprobs(engine)
        weights = weights_of(plain(model))
        assert engine.update_weights_from_tensor(list(weights.items()))[0]
        name = next(name for name in weights if name.endswith(("a_proj.weight", "q_proj.weight")))
        narrow = [(name, weights[name].to(torch.float8_e4m3fn))]
        assert "Send it plain" in engine.update_weights_from_tensor(narrow)[1]
        assert not torch.allclose(logprobs(engine), other, atol=0.1)
        assert_serves_packed(engine, rounded)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("mxfp4", "gpt_oss"),
        *(full(name, "llama") for name in ("awq", "fp8-blocks", "gptq-v2-3", "modelopt-nvfp4")),
    ],
)
def test_a_dummy_is_packed_like_its_checkpoint(quantized, name, model):
    packed, _ = quantized(name, model)
    with start(packed) as real, start(packed, load_format="dummy") as dummy:
        assert weight_memory(dummy) == weight_memory(real)
        assert logprobs(dummy).isfinite().all()
        assert "Give a plain checkpoint" in dummy.update_weights_from_disk(packed)[1]


def test_packed_weights_are_released_resumed_and_updated(quantized):
    name = "gptq-reordered"
    (first, first_plain), (second, second_plain) = quantized(name), quantized(name, seed=1)
    with start(first, enable_memory_saver=True) as engine:
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert engine.update_weights_from_disk(second)[0]
        assert_serves_packed(engine, second_plain)
        assert "quantized otherwise" in engine.update_weights_from_disk(first_plain)[1]

        weights = weights_of(first)
        wrong = weights | {f"{UP}.qweight": weights[f"{UP}.qweight"].float()}
        for tensors, complaint in [(without("scales")(weights), "one call"), (wrong, "is float32")]:
            assert complaint in engine.update_weights_from_tensor(list(tensors.items()))[1]
        assert_serves_packed(engine, second_plain)
        assert engine.update_weights_from_tensor(list(weights.items()))[0]
        assert_serves_packed(engine, first_plain)


def test_packed_weights_come_back_from_a_backup(quantized):
    packed, unpacked = quantized("modelopt-nvfp4", "mixtral")
    with start(packed, enable_memory_saver=True, enable_weights_cpu_backup=True) as engine:
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert_serves_packed(engine, unpacked)
