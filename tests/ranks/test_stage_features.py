"""One engine of two stages, with every feature on at once. The last test kills it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from graftwork.api import OverloadedError
from tests.support.adapters import MIXED, altered, check_mixed, lora_paths, write_mixed
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import ENDLESS, GREEDY, PROMPT, assert_at_rest, small_engine
from tests.support.parity import branching_prompts, check_greedy
from tests.support.processes import descendants
from tests.support.ranks import check_killing, followers
from tests.support.reference import Reference
from tests.support.tiers import ask, close_to, flush, prompt, stored_in

PROMPTS = branching_prompts()[:3]
SHAPE = {"num_hidden_layers": 3, "max_position_embeddings": 8000}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("three"), **SHAPE)


@pytest.fixture(scope="module")
def reference(path):
    return Reference(path)


@pytest.fixture(scope="module")
def tuned(reference, tmp_path_factory):
    """`layer` changes nothing in the last stage."""
    configs = {name: MIXED[name] for name in ("all", "layer", "vocabulary")}
    return write_mixed(reference, tmp_path_factory.mktemp("adapters"), configs)


@pytest.fixture(scope="module")
def started(path, tuned, tmp_path_factory):
    before = descendants()
    with small_engine(
        path,
        in_process=False,
        pp_size=2,
        plugins=["tests.support.small_budget"],
        device="overlapping",
        dtype="float32",
        page_size=4,
        chunked_prefill_size=24,
        max_total_tokens=8000,
        lora_paths=lora_paths(tuned),
        max_loras_per_batch=2,
        enable_memory_saver=True,
        enable_return_hidden_states=True,
        enable_hierarchical_cache=True,
        **stored_in("file", path=str(tmp_path_factory.mktemp("kv"))),
    ) as engine:
        yield engine, descendants() - before


@pytest.fixture
def engine(started):
    return started[0]


@pytest.fixture
def restoring(engine, path):
    yield
    assert engine.update_weights_from_disk(path)[0]


def test_logprobs_match_transformers(engine, reference):
    check_greedy(engine, reference, branching_prompts(), 9, logprob_start_len=0)
    check_greedy(engine, reference, branching_prompts(), 9)


@pytest.mark.full
def test_penalties_grammars_and_hidden_states_are_those_of_one_rank(engine, path):
    schema = json.dumps({"type": "array", "items": {"type": "boolean"}, "maxItems": 3})
    kinds = [{"json_schema": schema}, {"frequency_penalty": 2}, {"repetition_penalty": 1.9}, {}]
    sampling = [{"max_new_tokens": 12, "sampling_seed": 1} | kind for kind in kinds]
    call = {"input_ids": [PROMPT] * 4, "sampling_params": sampling, "return_hidden_states": True}
    with small_engine(path, dtype="float32", enable_return_hidden_states=True) as alone:
        expected = alone.generate(**call)
    for ours, theirs in zip(engine.generate(**call), expected, strict=True):
        assert ours["output_ids"] == theirs["output_ids"]
        for pair in zip(*(r["meta_info"]["hidden_states"] for r in (ours, theirs)), strict=True):
            torch.testing.assert_close(*map(torch.tensor, pair), atol=1e-4, rtol=0)


def test_more_adapters_than_slots(engine, tuned):
    check_mixed(engine, tuned, PROMPTS[:2], 3, logprob_start_len=0)


def test_adapters_that_differ_in_one_stage_share_no_prefix(engine, tuned, tmp_path):
    def edit(tensors):
        return {name: t + ("layers.0.mlp.up_proj" in name) for name, t in tensors.items()}

    assert engine.load_lora_adapter("near", altered(tuned["all"].path, tmp_path, edit)).success
    results = [engine.generate(None, GREEDY, PROMPTS[0], lora_path=n) for n in ("all", "near")]
    assert results[1]["meta_info"]["cached_tokens"] == 0
    assert engine.unload_lora_adapter("near").success


def test_an_adapter_for_a_layer_that_no_stage_has_is_refused(engine, tuned, tmp_path):
    def edit(tensors):
        return {name.replace("layers.0.", "layers.3."): t for name, t in tensors.items()}

    outcome = engine.load_lora_adapter("deep", altered(tuned["all"].path, tmp_path, edit))
    assert "Left over" in outcome.error_message


def test_stored_pages_return_only_under_the_weights_of_every_stage(engine, path, restoring):
    expected, _ = ask(engine, prompt(0))
    flush(engine)
    assert ask(engine, prompt(0)) == (close_to(expected), (0, 0, 48))
    name = "model.layers.0.mlp.up_proj.weight"
    original = load_file(Path(path, "model.safetensors"))[name]
    assert engine.update_weights_from_tensor([(name, original * 2)])[0]
    assert ask(engine, prompt(0))[1] == (0, 0, 0)
    flush(engine)
    assert engine.update_weights_from_tensor([(name, original)])[0]
    assert ask(engine, prompt(0)) == (close_to(expected), (0, 0, 48))


def test_nothing_is_served_until_every_stage_has_its_weights_again(engine, tmp_path, restoring):
    other = write_checkpoint(tmp_path, seed=1, **SHAPE)
    tensors = load_file(Path(other, "model.safetensors"))
    late = [(name, tensors.pop(name)) for name in ["model.layers.0.mlp.up_proj.weight"]]
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    assert engine.update_weights_from_tensor(list(tensors.items()))[0]
    with pytest.raises(OverloadedError, match=r"Rank 1: .*Missing: model.layers.0.mlp.up_proj"):
        engine.generate(None, GREEDY, PROMPT)
    assert not engine.update_weights_from_tensor([(late[0][0], late[0][1][1:])])[0]
    assert engine.update_weights_from_tensor(late)[0]
    check_greedy(engine, Reference(other), PROMPTS, 3)


def test_aborts_with_steps_in_every_stage_lose_no_page(engine, reference):
    streams = [engine.generate(None, ENDLESS, [i] * 5, stream=True) for i in range(3)]
    for stream in streams:
        next(stream)
    check_greedy(engine, reference, PROMPTS, 5)
    for stream in streams:
        stream.close()
    assert_at_rest(engine)


def test_killing_a_stage_fails_its_requests_and_leaves_no_process(started):
    engine, processes = started
    doomed = engine.generate(input_ids=PROMPT, sampling_params=ENDLESS, stream=True)
    next(doomed)
    [follower] = followers(processes)
    check_killing(follower, [doomed], processes, "Rank 1 was killed by signal 9")
