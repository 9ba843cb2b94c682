"""The `transformers` fallback gives transformers' results, or refuses the model."""

import functools
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

from graftwork.api import ConfigurationError
from graftwork.testing.models import ModelContract
from tests.support import own_code
from tests.support.checkpoints import edit_config, edit_weights, randomize, write_checkpoint
from tests.support.deferred import Deferred
from tests.support.engines import PLATFORMS, plain_request, small_engine
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference

full = pytest.mark.full
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
MODELS = {
    "cohere2": WINDOWS | {"logit_scale": 0.5, "tie_word_embeddings": True},
    "olmoe": EXPERTS | {"num_experts": 4},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "vaultgemma": WINDOWS
    | {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "granite_swa": WINDOWS | {"logits_scaling": 2.0},
    "starcoder2": {"sliding_window": 8},
    "phi": {},
    "olmo2": {},
    "stablelm": {},
    "glm4": {"head_dim": 16},
    "smollm3": {"no_rope_layer_interval": 2},
    "gpt_bigcode": {},
    "minicpm3": LATENT | {"v_head_dim": 8, "num_key_value_heads": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    # Its router's bias is a buffer that a checkpoint may lack.
    "axk1": EXPERTS
    | LATENT
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4},
    # Stores as one tensor what its modules hold as three.
    "sarvam_moe": EXPERTS | {"num_experts": 4, "n_group": 1, "topk_group": 1},
}
QUICK = list(MODELS)[:10]
PROMPTS = branching_prompts()[:4]


def write(path, model_type, **values):
    return write_checkpoint(path, model_type, tokenizer=False, pad_token_id=None, **values)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: write(tmp_path_factory.mktemp(name), name, **MODELS[name]))


def reference_for(path):
    reference = Reference(path)
    reference.model.set_attn_implementation("eager")  # The default ignores a cap on scores.
    return reference


def check(path, reference, **options):
    with open_engine(path, "cpu", model_impl="transformers", **options) as (engine, _):
        check_greedy(engine, reference, PROMPTS[:2], 3, logprob_start_len=0)


def check_every_arrangement(path, reference, platform, **options):
    """Chunked and batched, then cached, then retracted. The prompts are longer than any window."""
    pool = {"max_total_tokens": 96, "schedule_conservativeness": 0, "page_size": 4}
    sizes = {"chunked_prefill_size": 19, "max_running_requests": 4, "context_length": 64}
    with open_engine(path, platform, **pool, **sizes, **options) as (engine, counters):
        assert engine.get_server_info()["model_impl"] == "transformers"
        check_greedy(engine, reference, PROMPTS, 4, logprob_start_len=0)
        metas = check_greedy(engine, reference, PROMPTS[2:], 2)
        assert any(meta["cached_tokens"] for meta in metas)
        crowd = [[index, *PROMPTS[0][:20]] for index in range(4)]
        metas = check_greedy(engine, reference, crowd, 8)
        assert any(meta["num_retractions"] for meta in metas)
    return counters


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        pytest.param(name, platform, marks=[] if name in QUICK and platform == "cpu" else full)
        for name in MODELS
        for platform in PLATFORMS
    ],
)
def test_matches_transformers(checkpoint, name, platform):
    path = checkpoint(name)
    counters = check_every_arrangement(path, reference_for(path), platform)
    assert not counters or counters.replays


@full
@pytest.mark.parametrize("name", ["cohere2", "granite_swa", "opt"])
class TestContract(ModelContract):
    provider = "transformers"

    @pytest.fixture
    def checkpoint(self, checkpoint, name):
        return checkpoint(name)

    @pytest.fixture
    def reference(self, checkpoint):
        return reference_for(checkpoint).logits


@full
@pytest.mark.parametrize("path", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_weights(path):
    prompts = AutoTokenizer.from_pretrained(path)(["The capital of France is", "1, 2, 3"]).input_ids
    options = {"model_impl": "transformers", "chunked_prefill_size": 4, "max_running_requests": 2}
    with open_engine(path, "cpu", **options) as (engine, _):
        check_greedy(engine, Reference(path), prompts, 6, logprob_start_len=0)


@pytest.mark.parametrize("name", ["olmoe", pytest.param("sarvam_moe", marks=full)])
def test_reads_the_modules_own_layout_too(checkpoint, name, tmp_path):
    reference = reference_for(checkpoint(name))
    reference.model.save_pretrained(tmp_path, save_original_format=False, max_shard_size="200KB")
    published = load_file(f"{checkpoint(name)}/model.safetensors")
    assert published.keys() != reference.model.state_dict().keys()
    check(str(tmp_path), reference)


@full
@pytest.mark.parametrize("kept", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_tensor_may_be_stored_under_either_name(checkpoint, kept, tmp_path):
    def rename(tensors):
        embedding = tensors.pop("model.embed_tokens.weight")
        return tensors | {f"{name}.weight": embedding for name in kept}

    path = str(shutil.copytree(checkpoint("cohere2"), tmp_path / "copy"))
    edit_weights(path, rename)
    check(path, reference_for(checkpoint("cohere2")))


def test_a_missing_expert_is_named(checkpoint, tmp_path):
    lost = "model.layers.1.mlp.experts.2.up_proj.weight"
    path = shutil.copytree(checkpoint("olmoe"), tmp_path / "copy")
    edit_weights(path, lambda tensors: {name: t for name, t in tensors.items() if name != lost})
    with pytest.raises(ConfigurationError, match=f"Missing: {lost}"):
        small_engine(path, skip_tokenizer_init=True)


@pytest.mark.parametrize("name", ["olmoe", pytest.param("cohere2", marks=full)])
def test_dummy_weights_then_an_update(checkpoint, name, tmp_path):
    path = checkpoint(name)
    shutil.copy(f"{path}/config.json", tmp_path)
    options = {"load_format": "dummy", "enable_memory_saver": True, "max_running_requests": 2}
    with open_engine(str(tmp_path), "cpu", **options) as (engine, _):
        assert plain_request(engine)
        usage = engine.get_server_info()["internal_states"][0]["memory_usage"]
        reference = reference_for(path)
        assert usage["weight"] * 2**30 == sum(p.nbytes for p in reference.model.parameters())
        # This frees just the declared tensors, so the modules must hold no others.
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert engine.update_weights_from_disk(path)[0]
        check_greedy(engine, reference, PROMPTS[:2], 3)


@full
@pytest.mark.parametrize("name", MODELS)
def test_runs_in_bfloat16(checkpoint, name):
    path = checkpoint(name)
    with open_engine(path, "cpu", dtype="bfloat16", max_running_requests=2) as (engine, _):
        check_greedy(engine, reference_for(path), [PROMPTS[3][:4]], 2, tolerance=0.5)


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 128,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "factor": 4.0,
}
CHUNKED = {"attention_chunk_size": 128, "num_local_experts": 2, "intermediate_size_mlp": 32}


@pytest.mark.parametrize(
    ("model_type", "values", "reason"),
    [
        ("bloom", {}, "applies attention masks itself"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "has conv layers"),
        ("olmo2", {"is_causal": False}, "bidirectional"),
        ("olmo2", {"add_cross_attention": True}, "cross-attention"),
        ("olmo2", {"rope_parameters": LONGROPE}, "depend on the longest sequence"),
        pytest.param("falcon", {"alibi": True}, "ALiBi|masks itself", marks=full),
        pytest.param("llama4_text", CHUNKED, "chunked", marks=full),
        pytest.param("rwkv", {}, "none of its layers", marks=full),
    ],
)
def test_refuses_by_name(tmp_path, model_type, values, reason):
    path = write(tmp_path, model_type, **values)
    with pytest.raises(ConfigurationError, match=rf"can't run \w+ForCausalLM: .*({reason})"):
        small_engine(path, skip_tokenizer_init=True)


@full
@pytest.mark.parametrize(
    ("model_type", "values"), [("olmo2", {"rope_parameters": LONGROPE}), ("llama4_text", CHUNKED)]
)
def test_a_shorter_context_is_a_way_out(tmp_path, model_type, values):
    path = write(tmp_path, model_type, **values)
    check(path, reference_for(path), context_length=128)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"model_type": "unheard_of"}, "doesn't know its model_type 'unheard_of'"),
        ({"architectures": ["Olmo2ForSequenceClassification"]}, "not one of transformers' causal"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_refuses_a_config_that_it_cannot_use(checkpoint, tmp_path, values, reason):
    path = shutil.copytree(checkpoint("olmo2"), tmp_path / "copy")
    edit_config(path, **values)
    with pytest.raises(ConfigurationError, match=reason):
        small_engine(path, skip_tokenizer_init=True)


@pytest.fixture
def sapling(tmp_path, monkeypatch):
    """Writes a checkpoint with its own code, and returns its path and a `Reference`."""
    modules = str(tmp_path / "modules")
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)

    def write_sapling(quirk=""):
        reference = Reference.__new__(Reference)
        reference.model = own_code.SaplingForCausalLM(own_code.SaplingConfig(quirk=quirk)).eval()
        randomize(reference.model, seed=0)
        path = tmp_path / "sapling"
        reference.model.save_pretrained(path)
        shutil.copy(own_code.__file__, path / "sapling.py")
        classes = {"AutoConfig": "SaplingConfig", "AutoModelForCausalLM": "SaplingForCausalLM"}
        edit_config(path, auto_map={role: f"sapling.{name}" for role, name in classes.items()})
        return str(path), reference

    return write_sapling


def global_state():
    return (
        list(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS),
        list(transformers.AttentionMaskInterface()),
        dict(transformers.CONFIG_MAPPING._extra_content),
        dict(AutoModelForCausalLM._model_mapping._extra_content),
        transformers.logging.get_verbosity(),
        torch.get_default_dtype(),
        torch.get_rng_state().tolist(),
    )


def test_runs_trusted_code_from_recordings_and_leaves_transformers_alone(sapling, caplog):
    path, reference = sapling()
    before = global_state()
    logging.getLogger("graftwork").addHandler(caplog.handler)
    try:
        options = {"trust_remote_code": True, "log_level": "info"}
        assert check_every_arrangement(path, reference, "deferred", **options).replays
    finally:
        logging.getLogger("graftwork").removeHandler(caplog.handler)
    assert "SaplingForCausalLM runs on transformers' modules" in caplog.text
    assert global_state() == before


def test_untrusted_code_is_never_imported(sapling, tmp_path):
    path, _ = sapling()
    (tmp_path / "sapling/sapling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ConfigurationError, match=r"sapling\.SaplingConfig.*trust_remote_code"):
        small_engine(path, skip_tokenizer_init=True)
    assert not (tmp_path / "ran").exists()


def test_a_model_that_reads_values_on_the_host_runs_unrecorded(sapling):
    path, reference = sapling("reads")
    deferred = Deferred()
    options = {"chunked_prefill_size": 8, "max_running_requests": 2, "trust_remote_code": True}
    with small_engine(path, skip_tokenizer_init=True, **deferred.keywords, **options) as engine:
        check_greedy(engine, reference, [PROMPTS[1], PROMPTS[3]], 3)
    assert not deferred.counters.replays


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("mixes", "split or batched"),
        ("remembers", "keeps state"),
        ("counts", "counts tokens itself"),
        ("bypasses", "none of its layers uses"),
        ("bidirectional", "SaplingLayer is bidirectional"),
    ],
)
def test_refuses_code_that_would_be_wrong(sapling, quirk, reason):
    path, _ = sapling(quirk)
    with pytest.raises(ConfigurationError, match=f"SaplingForCausalLM: .*{reason}"):
        small_engine(path, skip_tokenizer_init=True, trust_remote_code=True)
