"""What only some families have: other layouts of their checkpoints, a latent pool, real weights."""

import json
import re
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from graftwork.api import ConfigurationError, PlatformProvider, Provider, hookimpl
from tests.support.checkpoints import TINY, edit_config, edit_weights, randomize, write_checkpoint
from tests.support.parity import assert_serves, branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference
from tests.support.variants import ALL, DEEPSEEK, FAMILIES, GEMMA, PHI3, longrope, rope

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


def each(*names, quick=()):
    cases = [pytest.param(name, marks=[] if name in quick else pytest.mark.full) for name in names]
    return pytest.mark.parametrize("name", cases)


def check(engine, reference):
    check_greedy(engine, reference, branching_prompts()[:2], 4, logprob_start_len=0)


def stored_names(path):
    return set(load_file(Path(path, "model.safetensors")))


@each("mixtral", "qwen3_moe", "granitemoe", "deepseek_v2", "deepseek_v3", quick=["mixtral"])
def test_experts_stacked_as_transformers_holds_them(variant, copy_of, name):
    path, reference = copy_of(name), Reference(variant(name))
    stacked = "experts.gate_up_proj"
    assert not any(key.endswith(stacked) for key in stored_names(path))
    edit_weights(path, lambda _: reference.model.state_dict())
    assert any(key.endswith(stacked) for key in stored_names(path))
    assert_serves(path, reference)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda w, name: {k: v for k, v in w.items() if k != name}, r"Missing: \S+experts.3.w2"),
        (lambda w, name: w | {name.replace(".3.", ".4."): w[name]}, r"Left over: \S+experts.4.w2"),
        (
            lambda w, name: w | {"model.layers.1.mlp.experts.down_proj": w[name].repeat(4, 1, 1)},
            "Left over",
        ),
    ],
    ids=["one missing", "one too many", "both layouts"],
)
def test_every_expert_is_accounted_for(copy_of, edit, complaint):
    path = copy_of("mixtral")
    edit_weights(path, lambda w: edit(w, "model.layers.1.block_sparse_moe.experts.3.w2.weight"))
    with pytest.raises(ConfigurationError, match=complaint), open_engine(path, "cpu"):
        pass


@each(*FAMILIES, quick=["gemma2", "qwen3_moe"])
def test_dummy_weights_run_and_a_trainer_replaces_them(variant, name):
    reference = Reference(variant(name))
    with open_engine(variant(name), "cpu", load_format="dummy") as (engine, _):
        result = engine.generate(input_ids=[1, 2, 3], sampling_params=GREEDY, return_logprob=True)
        assert all(-20 < entry[0] < 0 for entry in result["meta_info"]["output_token_logprobs"])
        success, message = engine.update_weights_from_tensor(
            [*reference.model.state_dict().items()]
        )
        assert success, message
        check(engine, reference)


@pytest.mark.parametrize("layout", ["published", pytest.param("in memory", marks=pytest.mark.full)])
def test_gemma3_from_a_multimodal_checkpoint(tmp_path, layout):
    # As in the published configs: the older spelling of RoPE, and no context length.
    text = {key: value for key, value in TINY.items() if key != "max_position_embeddings"}
    text |= GEMMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=json.loads(json.dumps(text)),
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    model = AutoModelForCausalLM.from_config(config)
    randomize(model, seed=0)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, drop=["tie_word_embeddings"], text_config=text)
    reference = Reference(tmp_path)
    assert "language_model.model.norm.weight" in stored_names(tmp_path)
    if layout == "in memory":
        edit_weights(tmp_path, lambda _: model.state_dict())
    with open_engine(str(tmp_path), "cpu", max_running_requests=2) as (engine, _):
        assert engine.get_server_info()["context_length"] == 131_072
        check(engine, reference)


@pytest.mark.parametrize(
    ("name", "impl"), [("qwen3_5_text", "auto"), ("llama-linear", "transformers")]
)
def test_an_added_scaling_keeps_the_rest_of_rope(variant, copy_of, name, impl):
    scaling, scaled = {"rope_type": "linear", "factor": 4.0}, copy_of(name)
    edit_config(scaled, rope_parameters=ALL[name]["rope_parameters"] | scaling)
    options = {"model_impl": impl, "json_model_override_args": {"rope_scaling": scaling}}
    with open_engine(variant(name), "cpu", **options) as (engine, _):
        check(engine, Reference(scaled))


def test_gpt2_as_it_was_published(variant, copy_of):
    path = copy_of("gpt2")
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.ones(())}
    edit_weights(path, lambda w: {k.removeprefix("transformer."): v for k, v in w.items()} | masks)
    with open_engine(path, "cpu") as (engine, _):
        assert engine.get_server_info()["context_length"] == TINY["max_position_embeddings"]
        check(engine, Reference(variant("gpt2")))


@pytest.mark.full
def test_phi3_with_the_first_name_of_longrope(tmp_path):
    path = write_checkpoint(tmp_path, "phi3", **PHI3 | longrope())
    reference, scaling = Reference(path), longrope()["rope_parameters"]
    factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
    older = {"rope_scaling": {"type": "su", **factors}, "rope_theta": scaling["rope_theta"]}
    edit_config(path, drop=["rope_parameters"], **older)
    assert_serves(path, reference)


def test_deepseek_skips_the_layer_that_predicts_further_tokens(variant, copy_of):
    path = copy_of("deepseek_v3")
    edit_weights(path, lambda w: w | {"model.layers.2.eh_proj.weight": torch.ones(4)})
    assert_serves(path, Reference(variant("deepseek_v3")))


def test_a_deepseek_token_takes_the_size_of_the_latent(variant):
    with open_engine(variant("deepseek_v3"), "cpu") as (engine, _):
        usage = engine.get_server_info()["internal_states"][0]["memory_usage"]
    elements = TINY["num_hidden_layers"] * (DEEPSEEK["kv_lora_rank"] + DEEPSEEK["qk_rope_head_dim"])
    assert usage["kvcache"] * 2**30 / usage["token_capacity"] == elements * torch.float32.itemsize


def test_the_architecture_in_the_docs(tiny_llama):
    page = Path(__file__).parents[2].joinpath("docs/models.md").read_text()
    [source] = re.findall(r"## Writing an architecture.*?```python(.*?)```", page, re.DOTALL)
    module = ModuleType("acme")
    exec(source, vars(module))
    assert_serves(tiny_llama, Reference(tiny_llama), plugins=[module], model_impl="acme")


class OlderBackend:
    """Declares no capability, as a backend written before these features would."""

    @hookimpl
    def graftwork_attention_backends(self):
        yield Provider("older", lambda context: context.build("torch_native"))

    @hookimpl
    def graftwork_platforms(self):
        prefers = {
            "attention": ["older", "torch_native"],
            "kernels": ["torch"],
            "sampler": ["torch"],
        }
        yield PlatformProvider("elder", lambda context: context.build("cpu"), prefers=prefers)


@pytest.mark.parametrize(("name", "chosen"), [("llama", "older"), ("gemma2", "torch_native")])
def test_a_backend_that_lacks_a_feature_is_passed_over(variant, name, chosen):
    with open_engine(variant(name), "elder", plugins=[OlderBackend()]) as (engine, _):
        info = engine.get_server_info()
    assert info["prefill_attention_backend"] == info["decode_attention_backend"] == chosen


def test_the_nearest_backend_stands_in_for_sglangs_kernels(variant, caplog):
    names = {
        "attention_backend": "flashmla",
        "prefill_attention_backend": "fa4",
        "decode_attention_backend": "cutlass_mla",
    }
    options = {"plugins": [OlderBackend()], **names}
    with open_engine(variant("deepseek_v3"), "elder", **options) as (engine, _):
        info = engine.get_server_info()
    assert info["prefill_attention_backend"] == info["decode_attention_backend"] == "torch_native"
    for option, name in names.items():
        assert f"{option}={name} is not installed" in caplog.text


@pytest.mark.parametrize(
    ("name", "need"), [("gemma2", "softcap"), ("gpt_oss", "sinks"), ("deepseek_v3", "latent")]
)
def test_a_backend_that_lacks_a_feature_is_refused(variant, name, need):
    options = {"plugins": [OlderBackend()], "decode_attention_backend": "older"}
    with (
        pytest.raises(ConfigurationError, match=need),
        open_engine(variant(name), "cpu", **options),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "values", "key"),
    [
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", rope("default"), "rope_parameters"),
        ("phi3", rope("default", partial_rotary_factor=0.2), "partial_rotary_factor"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"max_position_embeddings": 600}, "n_positions"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_key(variant, name, values, key):
    options = {"json_model_override_args": values, "model_impl": name.removesuffix("_text")}
    with pytest.raises(ConfigurationError, match=key), open_engine(variant(name), "cpu", **options):
        pass


@each(*FAMILIES)
def test_bfloat16_stays_near_float32(variant, name):
    prompt = branching_prompts()[4]
    logprobs = Reference(variant(name)).logits(prompt[:-1]).log_softmax(-1)
    expected = logprobs[range(len(logprobs)), prompt[1:]]
    with open_engine(variant(name), "cpu", dtype="bfloat16") as (engine, _):
        scored = {"return_logprob": True, "logprob_start_len": 0}
        meta = engine.generate(input_ids=prompt, sampling_params=GREEDY, **scored)["meta_info"]
    actual = torch.tensor([entry[0] for entry in meta["input_token_logprobs"][1:]])
    # The median, since rounding sends a few tokens to other experts.
    assert (actual - expected).abs().median() < 0.1


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [n for n in FAMILIES if not n.startswith(("gpt2", "deepseek"))])
def test_deterministic_results_ignore_batch_chunks_and_cache(variant, name, dtype):
    def generate(engine, prompts):
        results = engine.generate(input_ids=prompts, sampling_params=GREEDY, return_logprob=True)
        return [result["meta_info"]["output_token_logprobs"] for result in results]

    prompts = branching_prompts()
    options = {"enable_deterministic_inference": True, "dtype": dtype}
    with open_engine(variant(name), "cpu", cache_backend="none", **options) as (engine, _):
        alone = [generate(engine, [prompt])[0] for prompt in prompts]
    with open_engine(variant(name), "cpu", chunked_prefill_size=19, **options) as (engine, _):
        assert generate(engine, prompts) == alone
        assert generate(engine, prompts) == alone


@pytest.mark.full
@pytest.mark.parametrize(
    "path", ["openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_real_weights(path):
    story = "The lighthouse keeper climbed the stairs at dusk, as he had for forty years, and"
    texts = [
        f"{story} lit the lamp.",
        f"{story} found",
        "def fibonacci(n):",
        "Paris is the capital of",
    ]
    prompts, reference = AutoTokenizer.from_pretrained(path)(texts).input_ids, Reference(path)
    options = {"context_length": 256, "chunked_prefill_size": 16, "page_size": 4}
    with open_engine(path, "cpu", **options) as (engine, _):
        check_greedy(engine, reference, prompts, 8, logprob_start_len=0)
        assert all(meta["cached_tokens"] for meta in check_greedy(engine, reference, prompts, 8))
