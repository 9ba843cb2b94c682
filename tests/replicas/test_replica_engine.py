"""Two replicas behind one `Engine`. The tests share it, and the last one kills it."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file

from graftwork import CustomLogitProcessor
from graftwork.api import ConfigurationError, EngineError, OverloadedError, RequestError
from tests.support.adapters import Tuned
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import ENDLESS, GREEDY, PROMPT, ROOMY, small_engine, wait_until
from tests.support.processes import descendants, free_port, have_ended, is_running
from tests.support.reference import Reference
from tests.support.replicas import replica_processes
from tests.support.telemetry import Scrape
from tests.support.vision import FAMILIES, VisionReference, mixed_prompts, write_vision_model

RANKS = (0, 1)


def start(path, **options):
    return small_engine(path, in_process=False, dp_size=2, **options)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    lora = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}
    saver = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
    watched = {"enable_metrics": True, "enable_profiler": True}
    with start(tiny_llama, **ROOMY | lora | saver | watched) as engine:
        yield engine


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def restoring(engine, tiny_llama):
    yield
    assert engine.update_weights_from_disk(tiny_llama, abort_all_requests=True)[0]


def on(engine, rank, **keywords):
    return engine.generate(
        None, GREEDY, PROMPT, routed_dp_rank=rank, return_logprob=True, **keywords
    )


def endless(engine, rank, **keywords):
    stream = engine.generate(None, ENDLESS, PROMPT, stream=True, routed_dp_rank=rank, **keywords)
    assert next(stream)["meta_info"]["dp_rank"] == rank
    return stream


def states(engine, key):
    return [state[key] for state in engine.get_server_info()["internal_states"]]


def assert_all_serve(engine, reference, **keywords):
    for rank in RANKS:
        reference.assert_matches(PROMPT, on(engine, rank, **keywords))


def test_both_replicas_match_transformers(engine, reference):
    prompts = [list(range(3, 3 + length)) for length in range(1, 57, 7)]
    results = engine.generate(None, GREEDY, prompts, return_logprob=True, logprob_start_len=0)
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_matches(prompt, result)
    assert sorted(result["meta_info"]["dp_rank"] for result in results) == [0] * 4 + [1] * 4
    assert states(engine, "dp_rank") == [0, 1]
    assert engine.get_server_info()["load_balance_method"] == "round_robin"


def test_samples_stay_together_across_portions(engine):
    parameters = {"max_new_tokens": 1, "n": 80}
    results = engine.generate(None, parameters, [[5] * 500, [6] * 500])
    ranks = [result["meta_info"]["dp_rank"] for result in results]
    assert ranks in ([0] * 80 + [1] * 80, [1] * 80 + [0] * 80)


def test_a_request_can_be_pinned(engine):
    results = engine.generate(None, GREEDY, [PROMPT] * 3, data_parallel_rank=1)
    assert [result["meta_info"]["dp_rank"] for result in results] == [1, 1, 1]
    for rank in (2, -1, "0", True, [0]):
        with pytest.raises(RequestError, match=r"routed_dp_rank .* from 0 to 1"):
            on(engine, rank)
    with pytest.raises(RequestError, match="disagree"):
        on(engine, 0, data_parallel_rank=1)
    with pytest.raises(RequestError, match="bootstrap_room"):
        on(engine, 0, bootstrap_room=1)


@pytest.mark.full
def test_every_replica_has_the_grammar_vocabulary(engine):
    for rank in RANKS:
        result = engine.generate("a", {"regex": "[0-9]{3}"}, routed_dp_rank=rank)
        assert re.fullmatch("[0-9]{3}", result["text"])


def test_abort_pause_and_flush_reach_every_replica(engine):
    first, second = endless(engine, 0, rid="first"), endless(engine, 1)
    engine.abort_request("first")
    assert list(first)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert states(engine, "num_running_reqs") == [0, 1]
    assert not engine.flush_cache().success
    engine.pause_generation()
    assert list(second)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert states(engine, "stopped_by") == [["pause"], ["pause"]]
    engine.continue_generation()
    assert engine.flush_cache().success
    assert states(engine, "num_cached_pages") == states(engine, "num_used_pages") == [0, 0]


def test_updates_reach_every_replica(engine, reference, other, restoring):
    assert engine.update_weights_from_disk(other)[0]
    assert_all_serve(engine, Reference(other))
    assert engine.update_weights_from_tensor(list(reference.model.state_dict().items()))[0]
    assert_all_serve(engine, reference)
    success, message, _ = engine.update_weights_from_disk(Path(other, "absent"))
    assert not success
    assert "replica" not in message.replace(other, "")


def test_results_name_the_weights_of_their_own_replica(engine, other, restoring):
    before, slow = engine.weight_version, endless(engine, 1)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(engine.update_weights_from_disk, other, weight_version="new")
        try:
            wait_until(lambda: on(engine, 0)["meta_info"]["weight_version"] == "new")
            assert next(slow)["meta_info"]["weight_version"] == engine.weight_version == before
        finally:
            slow.close()
        assert update.result()[0]
    assert on(engine, 1)["meta_info"]["weight_version"] == engine.weight_version == "new"


def test_a_partial_failure_says_who_did_what(engine, reference, other, restoring):
    busy = endless(engine, 1)
    with pytest.raises(RequestError, match=r"only on replica 0, .* failed on replica 1: "):
        engine.release_memory_occupation(["weights"])
    busy.close()
    success, message, _ = engine.update_weights_from_disk(other, weight_version="half")
    assert not success
    assert re.search(r"only on replica 1, .* failed on replica 0: .* is released", message)
    engine.resume_memory_occupation()
    old, new = on(engine, 0), on(engine, 1)
    reference.assert_matches(PROMPT, old)
    Reference(other).assert_matches(PROMPT, new)
    assert old["meta_info"]["weight_version"] == engine.weight_version != "half"
    assert new["meta_info"]["weight_version"] == "half"


def test_a_group_without_a_rank_for_each_is_refused_at_once(engine):
    success, message = engine.init_weights_update_group("127.0.0.1", 1, 1, 2, backend="gloo")
    assert not success
    assert "world_size must be at least 3" in message


@pytest.mark.full
def test_a_trainer_broadcasts_to_every_replica(engine, other, restoring):
    port = free_port()
    script, file = (
        Path(__file__).parents[1] / "support/trainer.py",
        Path(other, "model.safetensors"),
    )
    names, tensors = zip(*sorted(load_file(file).items()), strict=True)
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
    assert_all_serve(engine, Reference(other))


def test_adapters_load_on_every_replica(engine, reference, tmp_path):
    tuned = Tuned(reference, tmp_path, r=4, target_modules=["q_proj", "v_proj"])
    assert engine.load_lora_adapter("a", tuned.path).loaded_adapters == {"a": tuned.path}
    assert_all_serve(engine, tuned, lora_path="a")
    assert engine.unload_lora_adapter("a").success
    for rank in RANKS:
        with pytest.raises(RequestError, match="No LoRA adapter"):
            on(engine, rank, lora_path="a")


def test_stage_times_are_summed(engine, reference):
    engine.get_stage_times(reset=True)
    assert_all_serve(engine, reference)
    assert engine.get_stage_times()["prefill"]["count"] == 2


@pytest.mark.full
def test_each_replica_writes_a_profile(engine, reference, tmp_path):
    engine.start_profile(output_dir=tmp_path)
    assert_all_serve(engine, reference)
    engine.stop_profile()
    assert sorted(re.search(r"DP-\d", file.name)[0] for file in tmp_path.iterdir()) == [
        "DP-0",
        "DP-1",
    ]


def test_one_replica_dies_and_then_the_last(engine, reference):
    processes = replica_processes()
    everything = [processes[0].parent(), *processes[0].parent().children(recursive=True)]
    doomed, spared = endless(engine, 0), endless(engine, 1)
    with ThreadPoolExecutor() as pool:
        processes[0].suspend()
        pending = pool.submit(states, engine, "dp_rank")
        processes[0].kill()
        with pytest.raises(EngineError, match=r"Replica 0 has stopped.*signal 9"):
            list(doomed)
        assert pending.result(60) == [1]
    assert engine.is_alive
    assert list(engine.lost_replicas) == engine.get_server_info()["lost_replicas"] == [0]
    for result in engine.generate(None, GREEDY, [PROMPT] * 2, return_logprob=True):
        reference.assert_matches(PROMPT, result)
    with pytest.raises(OverloadedError, match="Replica 0 has stopped"):
        on(engine, 0)
    metrics = engine.observers["prometheus"]
    wait_until(lambda: Scrape(metrics.render().decode())("num_running_reqs", dp_rank="1"))
    scrape = Scrape(metrics.render().decode())
    assert [scrape("replica_up", dp_rank=rank) for rank in "01"] == [0, 1]
    assert scrape("num_running_reqs", dp_rank="0") == 0
    assert all(scrape("queue_time_seconds_count", dp_rank=rank) for rank in "01")

    processes[1].kill()
    with pytest.raises(EngineError, match="Replica 1, the last"):
        list(spared)
    assert not engine.is_alive
    wait_until(lambda: have_ended(everything))
    wait_until(lambda: not engine._private_directory.exists())


def test_options_that_cannot_work_are_refused(tiny_llama):
    with pytest.raises(ConfigurationError, match="Leave in_process out"):
        small_engine(tiny_llama, data_parallel_size=2)
    with pytest.raises(ConfigurationError, match=r"no balancer named 'best'.* prefix_aware"):
        start(tiny_llama, load_balance_method="best")


@pytest.mark.full
def test_a_failed_start_leaves_nothing(tiny_llama):
    before = replica_processes()
    with pytest.raises(ConfigurationError, match=r"Replica \d can't start.*context_length"):
        start(tiny_llama, context_length=10**9)
    assert replica_processes() == before


@pytest.mark.full
def test_hung_replicas_go_with_their_dispatcher(tiny_llama):
    before = descendants()  # The shared engine lives on if the test that kills it is left out.
    with start(tiny_llama, load_balance_method="follow_bootstrap_room") as engine:
        results = engine.generate(None, GREEDY, [PROMPT] * 3, bootstrap_room=[7, 9, 4])
        assert [result["meta_info"]["dp_rank"] for result in results] == [1, 1, 0]
        processes = replica_processes(besides=before)
        processes[1].suspend()
        os.kill(processes[0].ppid(), signal.SIGKILL)
        wait_until(lambda: not engine.is_alive, 5)
        wait_until(lambda: not any(map(is_running, processes.values())), 5)


@pytest.mark.full
def test_embeddings_can_be_pinned(tiny_llama):
    with start(tiny_llama, is_embedding=True) as engine:
        first, second = (engine.encode("Hello", routed_dp_rank=rank) for rank in (1, 0))
    assert (first["meta_info"]["dp_rank"], second["meta_info"]["dp_rank"]) == (1, 0)
    assert first["embedding"] == pytest.approx(second["embedding"])


@pytest.mark.full
def test_images_pass_through_the_dispatcher(tmp_path):
    path = write_vision_model(tmp_path, next(iter(FAMILIES)))
    with start(path) as engine:
        metas = VisionReference(path).check(engine, mixed_prompts())
    assert {meta["dp_rank"] for meta in metas} == {0, 1}


@pytest.mark.full
def test_a_replica_that_hangs_is_stopped(tiny_llama, reference):
    class Hang(CustomLogitProcessor):
        def __call__(self, logits, custom_param_list=None):

            time.sleep(600)

    before = descendants()
    with start(tiny_llama, enable_custom_logit_processor=True, watchdog_timeout=3) as engine:
        hung = replica_processes(besides=before)[1]
        with pytest.raises(EngineError, match=r"Replica 1 has stopped.*watchdog_timeout"):
            on(engine, 1, custom_logit_processor=Hang.to_str())
        wait_until(lambda: not is_running(hung), 5)
        reference.assert_matches(PROMPT, on(engine, None))
