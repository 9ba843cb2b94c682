"""Our proposers: what they draft, and that it changes nothing."""

import json
import logging
import random
from array import array
from pathlib import Path

import pytest
import torch

from graftwork import Engine
from graftwork.api import ConfigurationError, DraftRequest, ProposerContext
from graftwork.registry import Setup
from graftwork.testing import ProposerContract
from tests.support.checkpoints import TINY, edit_weights, write_checkpoint
from tests.support.deferred import Deferred
from tests.support.engines import GREEDY, assert_at_rest, small_engine, state
from tests.support.parity import check_greedy
from tests.support.reference import Reference
from tests.support.speculation import PINNED, ReferenceHead, Spy, count_drafts, write_near_copy

HEADS = ["EAGLE", "EAGLE3"]
PROPOSERS = ["NGRAM", "STANDALONE", *HEADS]


class Ours:
    @pytest.fixture
    def checkpoints(self, tame, draft_options):
        return {"model_path": tame, **draft_options(self.provider)}


class TestNgram(Ours, ProposerContract):
    provider = "NGRAM"


class TestStandalone(Ours, ProposerContract):
    provider = "STANDALONE"


class TestEagle(Ours, ProposerContract):
    provider = "EAGLE"


class TestEagle3(Ours, ProposerContract):
    provider = "EAGLE3"


def forks():
    """They part at a page's end, where a head's KV differs although the page's tokens don't."""
    rng = random.Random(0)
    trunk = rng.choices(range(256), k=8)
    return [trunk + rng.choices(range(256), k=length) for length in (1, 2, 9, 30)] + [[7]]


def generate(engine, length=20, temperatures=(0, 0.3)):
    prompts = forks()
    common = GREEDY | {"max_new_tokens": length, "sampling_seed": 5}
    parameters = [common | {"temperature": temperatures[i % 2]} for i in range(len(prompts))]
    return engine.generate(input_ids=prompts, sampling_params=parameters)


def outputs(results):
    return [result["output_ids"] for result in results]


@pytest.fixture(scope="module")
def expected(tame):
    with small_engine(tame) as engine:
        return outputs(generate(engine))


@pytest.mark.parametrize("device", ["cpu", pytest.param("deferred", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", PROPOSERS)
def test_nothing_changes_in_a_crowded_pool(tame, draft_options, expected, name, device):
    deferred = Deferred()
    options = {"max_total_tokens": 88, "schedule_conservativeness": 0, "chunked_prefill_size": 24}
    options |= (
        PINNED | draft_options(name) | {"plugins": [deferred], "device": device, "page_size": 4}
    )
    with small_engine(tame, speculative_algorithm=name, **options) as engine:
        results = generate(engine)
        assert state(engine)["num_retractions"]
        assert_at_rest(engine)
    assert outputs(results) == expected
    assert min(count_drafts(results)) > 0
    assert not deferred.counters.hidden_syncs


@pytest.mark.parametrize(("name", "device"), [("EAGLE", "cpu"), ("EAGLE3", "deferred")])
def test_a_head_drafts_as_its_reference_does_from_cached_pages_too(tame, head, name, device):
    spy, trained = Spy(name), head(name)
    options = PINNED | {"speculative_draft_model_path": trained.path, "page_size": 4}
    options |= {"plugins": [spy, Deferred()], "device": device, "speculative_algorithm": "spy"}
    with small_engine(tame, **options) as engine:
        results = [generate(engine, 7, (0, 0)) for _ in range(2)][-1]
    assert all(result["meta_info"]["cached_tokens"] for result in results[:4])
    assert len(spy.seen) >= 10
    for text, drafts in spy.seen:
        assert drafts == trained.reference.draft(text, len(drafts))


@pytest.mark.parametrize(
    ("layout", "switches"),
    [
        ("speculators", ["norm_before_residual", "norm_before_fc"]),
        ("without a head", ["fc_norm", "norm_output"]),
    ],
)
def test_other_published_layouts_of_eagle3(tame, tmp_path, layout, switches):
    reference = ReferenceHead(tame, third=True, taps=[1, 4, 5], switches=switches)
    scatter_norms(reference)
    if layout == "without a head":
        del reference.lm_head
    config = json.loads(Path(reference.save(tmp_path), "config.json").read_text())
    if layout == "speculators":
        outer = {key: config.pop(key) for key in ("draft_vocab_size", *switches)}
        outer |= {"architectures": ["Eagle3Speculator"], "target_hidden_size": None}
        outer["eagle_aux_hidden_state_layer_ids"] = [1, 4, 5]
        config = outer | {"transformer_layer_config": config}
        edit_weights(tmp_path, lambda s: {k.replace("midlayer", "layers.0"): s[k] for k in s})
    else:
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 3, 4]}
        config["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 3, 3]}
    check_drafts(tame, reference, tmp_path, config)


@pytest.mark.parametrize(
    ("kind", "eagle_config", "dropped"),
    [
        ({"taps": []}, {"use_aux_hidden_state": False}, "fc.weight"),
        ({"taps": []}, {"use_aux_hidden_state": False}, None),
        ({"taps": [2, 4, 6]}, {"eagle_aux_hidden_state_layer_ids": [2, 4, 6]}, None),
        ({"taps": [2, 4, 6]}, {"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}, None),
        ({"qwen": True}, None, None),
    ],
    ids=["final state", "spare fc", "last boundary", "last output", "two layers of Qwen3"],
)
def test_what_else_an_eagle3_head_reads(tiny_deep, tmp_path, kind, eagle_config, dropped):
    reference = ReferenceHead(tiny_deep, third=True, **kind)
    scatter_norms(reference)
    config = json.loads(Path(reference.save(tmp_path), "config.json").read_text())
    edit_weights(tmp_path, lambda stored: {k: t for k, t in stored.items() if k != dropped})
    check_drafts(tiny_deep, reference, tmp_path, config | {"eagle_config": eagle_config})


@pytest.fixture(scope="module")
def tiny_deep(tmp_path_factory):
    """Unlike in `tame`, each layer changes the hidden state much."""
    return write_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=6)


def scatter_norms(reference):
    for name, weight in reference.named_parameters():
        if "norm" in name:
            weight.data = torch.rand_like(weight) * 2


def check_drafts(target, reference, folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    spy, options = Spy("EAGLE3"), PINNED | {"speculative_draft_model_path": str(folder)}
    with small_engine(target, plugins=[spy], speculative_algorithm="spy", **options) as engine:
        generate(engine, 6, (0, 0))
    assert len(spy.seen) >= 10
    for text, drafts in spy.seen:
        assert drafts == reference.draft(text, len(drafts))


def test_only_eagle3_may_be_narrower_than_its_target(tame, expected, tmp_path):
    config = TINY | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    config |= {"hidden_size": 32, "target_hidden_size": TINY["hidden_size"], "eagle_config": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = PINNED | {"speculative_draft_model_path": str(tmp_path)}
    options["speculative_draft_load_format"] = "dummy"
    with pytest.raises(ConfigurationError, match="a target with a hidden_size of 32"):
        small_engine(tame, speculative_algorithm="EAGLE", **options)
    with small_engine(tame, speculative_algorithm="EAGLE3", **options) as engine:
        results = generate(engine, 4)
    assert outputs(results) == [ids[:4] for ids in expected]
    assert sum(count_drafts(results))


@pytest.mark.parametrize("name", HEADS)
def test_a_trained_head_is_accepted_far_more_often(tame, head, name):
    rates = []
    for path in (head(name).untrained, head(name).path):
        options = PINNED | {"speculative_num_steps": 1, "speculative_draft_model_path": path}
        with small_engine(tame, speculative_algorithm=name, **options) as engine:
            accepted, rejected = count_drafts(generate(engine, 24, (0, 0)))
        rates.append(accepted / (accepted + rejected))
    assert rates[0] < 0.04
    assert rates[1] > 0.2


def test_a_model_that_drafts_for_itself_is_always_right(variant):
    """With sliding layers, when sampled, in reused pages, and after its memory was lent out."""
    path = variant("gemma2")
    options = PINNED | {"speculative_draft_model_path": path, "speculative_algorithm": "STANDALONE"}
    options |= {"max_total_tokens": 120, "page_size": 4, "enable_memory_saver": True}
    with small_engine(path, **options) as engine:
        assert state(engine)["num_sliding_pages"]
        results = [*generate(engine, 30, (0, 1)), *generate(engine, 9, (1, 0))]
        engine.release_memory_occupation(["kv_cache"])
        engine.resume_memory_occupation(["kv_cache"])
        results += generate(engine, 9)
        check_greedy(engine, Reference(path), forks()[:3], 12)
    accepted, rejected = count_drafts(results)
    assert (accepted > 100, rejected) == (True, 0)


def test_a_draft_model_may_have_another_padding_and_a_shorter_context(tame, expected, tmp_path):
    path = write_checkpoint(tmp_path, "gpt2", vocab_size=270, max_position_embeddings=16)
    options = PINNED | {"speculative_draft_model_path": path, "speculative_algorithm": "STANDALONE"}
    with small_engine(tame, **options) as engine:
        results = generate(engine)
    assert outputs(results) == expected
    assert ["spec_verify_ct" in r["meta_info"] for r in results] == [True, True, False, False, True]


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4]),
        ([1, 2, 3, 4, 5, 6, 7, 0, 2, 3, 8, 1, 2, 3], [4, 5, 6, 7]),
        ([1, 2, 3, 1, 2, 4, 9, 1, 2], [4, 9]),
        ([5, 6, 5, 6, 5, 6], [5, 6, 5, 6]),
        ([1, 2, 3, 2], []),
        ([1], []),
        ([256, 512, 0, 7, 1, 2], []),  # Its bytes match, between two tokens.
    ],
)
def test_ngram_continues_the_latest_of_the_longest_matches(text, drafts):
    setup = Setup({"speculative_ngram_max_match_window_size": 3})
    context = ProposerContext(platform=None, target=None, max_drafts=4, load=None)
    proposer = setup.build(setup.lookup("proposer", "ngram"), context)
    reply = proposer.propose([DraftRequest(row=0, token_ids=array("i", text), max_drafts=4)])
    assert (reply.counts, reply.token_ids) == ([len(drafts)], drafts)


def test_what_cannot_work_is_refused_by_name(tame, tiny_llama, variant, head, tmp_path):
    foreign = write_checkpoint(tmp_path, vocab_size=512, tokenizer=False)
    for target, name, draft, more, message in [
        (variant("qwen3_next"), "NGRAM", None, {}, "Qwen3NextForCausalLM, as its recurrent"),
        (tame, "NGRAM", None, {"is_embedding": True}, "generates nothing"),
        (tame, "DFLASH", None, {}, "no proposer named 'DFLASH'.*EAGLE"),
        (tame, "NEXTN", None, {}, "needs speculative_draft_model_path"),
        (tame, "EAGLE", tame, {}, "no EAGLE head"),
        (tame, "EAGLE", head("EAGLE3").path, {}, "layout of EAGLE3"),
        (tiny_llama, "EAGLE3", head("EAGLE3").path, {}, "the target has 2 layers"),
        (tame, "STANDALONE", foreign, {}, "has 512 tokens"),
        (tame, "STANDALONE", variant("qwen3_next"), {}, "can't draft"),
        (tame, "STANDALONE", str(tmp_path / "absent"), {}, "absent"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            small_engine(
                target, speculative_algorithm=name, speculative_draft_model_path=draft, **more
            )


def test_options_without_effect_are_warned_of(tiny_llama, caplog):
    lengths = {"speculative_num_steps": 5, "speculative_num_draft_tokens": 4}
    with caplog.at_level(logging.WARNING, "graftwork"):
        small_engine(tiny_llama, speculative_num_steps=2).shutdown()
        with small_engine(
            tiny_llama, speculative_algorithm="NGRAM", speculative_eagle_topk=4, **lengths
        ) as engine:
            assert engine.get_server_info()["speculative_num_steps"] == 3
    assert "speculative_num_steps has no effect without speculative_algorithm" in caplog.text
    assert "drafts are chains" in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "mistral", "gemma3_text"])
def test_other_families_match_transformers(variant, tmp_path, name):
    path = variant(name)
    options = PINNED | {"speculative_draft_model_path": write_near_copy(tmp_path, path)}
    options |= Deferred().keywords
    with small_engine(path, speculative_algorithm="STANDALONE", **options) as engine:
        check_greedy(engine, Reference(path), forks(), 30)
        assert state(engine)["avg_spec_accept_length"] > 1.5


@pytest.mark.full
def test_smollm_drafts_for_its_larger_sibling(smollm):
    prompts = ["The three primary colours are", "def fibonacci(n):", "Once upon a time", "Paris is"]
    parameters = [
        GREEDY | {"max_new_tokens": 32, "temperature": temperature, "sampling_seed": 1}
        for temperature in (0, 0, 0.8, 0.8)
    ]
    drafting = PINNED | {"speculative_algorithm": "STANDALONE", "speculative_draft_model": smollm}
    results = []
    for options in ({}, drafting):
        options |= {"dtype": "float32", "device": "cpu", "max_total_tokens": 1024}
        with Engine(model_path=smollm.replace("135M", "360M"), **options) as engine:
            results.append(engine.generate(prompts, parameters))
    assert outputs(results[1]) == outputs(results[0])
    assert min(*count_drafts(results[1][:2]), *count_drafts(results[1][2:])) > 5


@pytest.mark.full
def test_deterministic_inference_is_bit_equal_with_drafts_in_bfloat16(tame, draft_options):
    drafting = PINNED | draft_options("STANDALONE") | {"speculative_algorithm": "STANDALONE"}
    parameters = GREEDY | {"max_new_tokens": 40, "temperature": 0.3, "sampling_seed": 1}
    results = []
    for options in ({}, drafting):
        options |= {"dtype": "bfloat16", "enable_deterministic_inference": True}
        with small_engine(tame, **options) as engine:
            results.append(engine.generate(None, parameters, forks(), return_logprob=True))
    plain, drafted = ([r["meta_info"]["output_token_logprobs"] for r in each] for each in results)
    assert drafted == plain
    assert min(count_drafts(results[1])) > 0
