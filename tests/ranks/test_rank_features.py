"""One engine of two ranks, with every feature on at once. The last test kills it."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from graftwork.api import RequestError
from tests.support.adapters import MIXED, Tuned, altered, check_mixed, lora_paths, write_mixed
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import ENDLESS, GREEDY, PROMPT, ROOMY, small_engine
from tests.support.parity import branching_prompts, check_greedy
from tests.support.processes import descendants
from tests.support.ranks import check_killing, followers, with_last_row
from tests.support.reference import Reference
from tests.support.speculation import PINNED, count_drafts, write_near_copy

PROMPTS = branching_prompts()[:3]


@pytest.fixture(scope="module")
def tuned(reference, tmp_path_factory):
    configs = {name: MIXED[name] for name in ("all", "patterns", "vocabulary")}
    return write_mixed(reference, tmp_path_factory.mktemp("adapters"), configs)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def started(tiny_llama, tuned, tmp_path_factory):
    before = descendants()
    with small_engine(
        tiny_llama,
        in_process=False,
        tp_size=2,
        dtype="float32",
        lora_paths=lora_paths(tuned),
        max_loras_per_batch=2,
        speculative_algorithm="STANDALONE",
        speculative_draft_model_path=write_near_copy(tmp_path_factory.mktemp("draft"), tiny_llama),
        enable_memory_saver=True,
        **PINNED | ROOMY,
    ) as engine:
        yield engine, descendants() - before


@pytest.fixture
def engine(started):
    return started[0]


@pytest.fixture
def restoring(engine, tiny_llama):
    yield
    assert engine.update_weights_from_disk(str(tiny_llama))[0]


def test_drafts_are_accepted_and_rejected_across_pages(engine, reference):
    metas = check_greedy(engine, reference, PROMPTS, 20, logprob_start_len=0)
    assert all(count_drafts([{"meta_info": meta} for meta in metas]))


def test_a_plan_may_be_long(engine, reference):
    check_greedy(
        engine, reference, [[(i * step) % 256 for i in range(400)] for step in (3, 5, 7)], 2
    )


@pytest.mark.full
def test_a_grammar_holds_and_the_ranks_follow_its_tokens(engine, reference):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    sampling = {"temperature": 1, "max_new_tokens": 80, "json_schema": json.dumps(schema)}
    result = engine.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True)
    assert [type(item) for item in json.loads(result["text"])] == [bool, bool]
    meta = result["meta_info"]
    scores = reference.logits(PROMPT + result["output_ids"]).log_softmax(-1)[len(PROMPT) - 1 :]
    # Masks only raise the chance of what is left.
    for (logprob, token_id, _), row in zip(meta["output_token_logprobs"], scores, strict=False):
        assert logprob >= row[token_id] - 2e-3


def test_more_adapters_than_slots(engine, tuned):
    check_mixed(engine, tuned, PROMPTS[:2], 3, logprob_start_len=0)


def test_a_name_can_be_loaded_again(engine, reference, tmp_path):
    for seed in (1, 2):
        late = Tuned(reference, tmp_path / str(seed), seed, r=4, target_modules=["o_proj"])
        assert engine.load_lora_adapter("late", late.path).success
        check_mixed(engine, {"late": late}, PROMPTS[:1], 2)
        assert engine.unload_lora_adapter("late").success


def test_adapters_that_differ_on_one_rank_share_no_prefix(engine, tuned, tmp_path):
    path = altered(tuned["all"].path, tmp_path / "near", with_last_row(1.0))
    assert engine.load_lora_adapter("near", str(path)).success
    results = [engine.generate(None, GREEDY, PROMPTS[0], lora_path=n) for n in ("all", "near")]
    assert results[1]["meta_info"]["cached_tokens"] == 0
    assert engine.unload_lora_adapter("near").success


def test_an_adapter_that_one_rank_refuses_is_loaded_on_none(engine, tuned, tmp_path):
    path = altered(tuned["all"].path, tmp_path / "broken", with_last_row(float("inf")))
    outcome = engine.load_lora_adapter("broken", str(path))
    assert not outcome.success
    assert outcome.error_message.startswith("Rank 1: ")
    with pytest.raises(RequestError, match="No LoRA adapter"):
        engine.generate(None, GREEDY, PROMPT, lora_path="broken")


def test_memory_release_and_updates_reach_every_rank(engine, other, restoring):
    engine.release_memory_occupation()
    assert not engine.update_weights_from_disk(other)[0]
    engine.resume_memory_occupation()
    tensors = load_file(Path(other, "model.safetensors"))
    assert not engine.update_weights_from_tensor(
        [("lm_head.weight", tensors["lm_head.weight"][1:])]
    )[0]
    assert engine.update_weights_from_tensor(list(tensors.items()))[0]
    check_greedy(engine, Reference(other), PROMPTS, 3)


def test_a_group_needs_a_place_for_each_rank(engine):
    success, message = engine.init_weights_update_group("127.0.0.1", 1, 1, 2, backend="gloo")
    assert not success
    assert "world_size must be at least 3" in message


def test_ranks_listen_on_loopback_alone(started):
    sockets = [
        one for process in started[1] if process.is_running() for one in process.net_connections()
    ]
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}


@pytest.mark.full
def test_a_trainer_broadcasts_to_every_rank(engine, other, restoring):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    file = Path(other, "model.safetensors")
    names, tensors = zip(*sorted(load_file(file).items()), strict=True)
    script = Path(__file__).parents[1] / "support/trainer.py"
    command = [sys.executable, "-P", script, str(port), "gloo", "3"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as trainer:
        try:
            joined = engine.init_weights_update_group("127.0.0.1", port, 1, 3, backend="gloo")
            assert joined == (True, "Joined the group 'weight_update_group' as ranks 1 to 2.")
            print(file, file=trainer.stdin, flush=True)
            described = [t.dtype for t in tensors], [t.shape for t in tensors]
            assert engine.update_weights_from_distributed(names, *described)[0]
            assert engine.destroy_weights_update_group()[0]
        finally:
            trainer.kill()
    check_greedy(engine, Reference(other), PROMPTS, 3)


def test_killing_a_rank_fails_its_requests_and_leaves_no_process(started):
    engine, processes = started
    doomed = engine.generate(input_ids=PROMPT, sampling_params=ENDLESS, stream=True)
    next(doomed)
    [follower] = followers(processes)
    check_killing(follower, [doomed], processes, "Rank 1 was killed by signal 9")
    assert not engine.is_alive
