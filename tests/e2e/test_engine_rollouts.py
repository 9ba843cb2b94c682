"""Pausing, lending memory and updating weights, against transformers."""

import gc
import random
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save, save_file

from graftwork.api import ConfigurationError, EngineError, OverloadedError, RequestError
from tests.support import pacing
from tests.support.checkpoints import edit_weights, write_checkpoint
from tests.support.deferred import Deferred
from tests.support.engines import (
    ENDLESS,
    GREEDY,
    PLATFORMS,
    assert_at_rest,
    platform_keywords,
    small_engine,
    state,
    wait_until,
)
from tests.support.pacing import SLOW, pause_after
from tests.support.processes import free_port
from tests.support.reference import Reference
from tests.support.rollouts import run_trainer_loop

PROMPT = list(range(10, 50))
NORM = "model.norm.weight"
SAVER = {"enable_memory_saver": True, "skip_tokenizer_init": True, "max_running_requests": 4}


class Checkpoint(Reference):
    def __init__(self, path):
        super().__init__(path)
        self.path = path
        self.file = Path(path, "model.safetensors")
        self.tensors = load_file(self.file)

    def assert_served_by(self, engine):
        result = engine.generate(None, GREEDY | {"max_new_tokens": 3}, PROMPT, return_logprob=True)
        self.assert_matches(PROMPT, result)
        return result["meta_info"]


@pytest.fixture(scope="module")
def old(tiny_llama):
    return Checkpoint(tiny_llama)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return Checkpoint(write_checkpoint(tmp_path_factory.mktemp("new"), tokenizer=False, seed=1))


@pytest.fixture(scope="module", params=PLATFORMS)
def shared_engine(request, tiny_llama):
    keywords = platform_keywords(request.param)
    keywords["plugins"] = [*keywords.get("plugins", ()), pacing]
    keywords["json_model_override_args"] = {"max_position_embeddings": 4000}
    with small_engine(tiny_llama, dist_timeout=120, **SAVER, **keywords) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine, old):
    assert shared_engine.update_weights_from_disk(old.path, weight_version="old")[0]
    yield shared_engine
    assert_at_rest(shared_engine)


def started(engine, mode):
    """A stream that is paused midway."""
    engine.pause_generation("in_place")
    stream = engine.generate(None, GREEDY, PROMPT, return_logprob=True, stream=True)
    pause_after(engine, 4, mode)
    return stream


def endless(engine, **keywords):
    return engine.generate(None, ENDLESS, PROMPT, stream=True, **SLOW, **keywords)


def last(stream):
    return list(stream)[-1]


def test_a_trainer_loop_on_cpu(tiny_llama):
    run_trainer_loop(tiny_llama, device="cpu", max_total_tokens=4096)


@pytest.mark.full
def test_a_trainer_loop_with_recorded_steps(tiny_llama):
    deferred, replays = Deferred(), []

    def count(engine):
        replays.append(deferred.counters.replays)
        deferred.counters.reset()

    small = {"max_total_tokens": 512, "max_running_requests": 3, "chunked_prefill_size": 21}
    run_trainer_loop(tiny_llama, after_resuming=count, **small, **deferred.keywords)
    assert deferred.counters.overlapped_replays
    assert all(replays)


@pytest.mark.parametrize(("mode", "retractions"), [("retract", 1), ("in_place", 0)])
def test_a_pause_changes_no_output(engine, old, mode, retractions):
    stream = started(engine, mode)
    late = engine.generate(None, GREEDY, PROMPT[:5], stream=True)
    before = state(engine)
    assert before["stopped_by"] == ["pause"]
    assert (before["num_running_reqs"], before["num_waiting_reqs"]) == (
        1 - retractions,
        1 + retractions,
    )
    assert engine.flush_cache().success == (mode == "retract")
    assert state(engine)["num_steps"] == before["num_steps"]
    engine.continue_generation()
    result = last(stream)
    old.assert_matches(PROMPT, result)
    old.assert_matches(PROMPT[:5], last(late))
    assert result["meta_info"]["num_retractions"] == retractions


def test_a_pause_aborts_by_default(engine):
    stream = endless(engine)
    engine.pause_generation()
    assert last(stream)["meta_info"]["finish_reason"]["type"] == "abort"
    with pytest.raises(RequestError, match="mode is invalid"):
        engine.pause_generation("nap")
    engine.continue_generation()


@pytest.mark.parametrize("how", ["disk", "tensors", "no flush"])
def test_an_update_is_served_without_stale_kv(engine, old, new, how):
    old.assert_served_by(engine)
    assert old.assert_served_by(engine)["cached_tokens"]
    if how == "disk":
        outcome = engine.update_weights_from_disk(Path(new.path), weight_version=how)
        assert engine.get_server_info()["model_path"] == new.path
    else:
        outcome = engine.update_weights_from_tensor(
            new.tensors.items(), flush_cache=how != "no flush", weight_version=how
        )
    assert outcome[0], outcome
    meta = new.assert_served_by(engine)
    assert (meta["cached_tokens"], meta["weight_version"]) == (0, how)
    assert engine.get_server_info()["weight_version"] == how


def test_tensors_may_have_any_float_type_and_layout(engine, new):
    tensors = {n: t.double().t().contiguous().t().requires_grad_() for n, t in new.tensors.items()}
    assert engine.update_weights_from_tensor({NORM: torch.ones(64, dtype=torch.bfloat16)})[0]
    assert engine.update_weights_from_tensor(tensors)[0]
    new.assert_served_by(engine)


def test_an_update_waits_for_earlier_requests_and_holds_later_ones(engine, old, new):
    with ThreadPoolExecutor() as pool:
        earlier = endless(engine, return_logprob=True, rid="a")
        next(earlier)
        update = pool.submit(engine.update_weights_from_disk, new.path, weight_version="new")
        wait_until(lambda: engine._client._calls or update.done())
        later = engine.generate(None, GREEDY, PROMPT, return_logprob=True, stream=True)
        dropped = engine.generate(None, GREEDY, PROMPT, stream=True)
        dropped.close()
        engine.abort_request("a")
        assert update.result()[0]
    for stream, checkpoint, version in ((earlier, old, "old"), (later, new, "new")):
        result = last(stream)
        checkpoint.assert_matches(PROMPT, result)
        assert result["meta_info"]["weight_version"] == version


def test_only_an_accepted_update_aborts_requests(engine, new):
    stream = started(engine, "in_place")
    assert not engine.update_weights_from_tensor({"x": torch.ones(1)}, abort_all_requests=True)[0]
    assert state(engine)["num_running_reqs"] == 1
    assert engine.update_weights_from_tensor(new.tensors, abort_all_requests=True)[0]
    assert last(stream)["meta_info"]["finish_reason"]["type"] == "abort"
    engine.continue_generation()


@pytest.mark.parametrize("flush_cache", [True, False])
def test_an_update_under_a_paused_request(engine, new, flush_cache):
    stream = started(engine, "in_place")
    num_old = len(next(stream)["output_ids"])
    success, _, num_paused = engine.update_weights_from_disk(new.path, flush_cache=flush_cache)
    assert (success, num_paused) == (True, 1)
    engine.continue_generation()
    result = last(stream)
    assert result["meta_info"]["num_retractions"] == flush_cache
    if flush_cache:
        ids, logprobs = result["output_ids"], result["meta_info"]["output_token_logprobs"]
        rest = {
            "output_ids": ids[num_old:],
            "meta_info": {"output_token_logprobs": logprobs[num_old:]},
        }
        new.assert_matches(PROMPT + ids[:num_old], rest)
    assert bool(new.assert_served_by(engine)["cached_tokens"]) == flush_cache


def test_no_request_runs_between_begin_and_end(engine, new):
    first, *rest = new.tensors.items()
    assert engine.begin_weight_update()[0]
    assert engine.update_weights_from_tensor([first])[0]
    stream = engine.generate(None, GREEDY, PROMPT, return_logprob=True, stream=True)
    assert state(engine)["num_waiting_reqs"] == 1
    assert engine.update_weights_from_tensor(rest)[0]
    assert engine.end_weight_update()[0]
    new.assert_matches(PROMPT, last(stream))


def test_an_end_that_overtakes_its_begin_leaves_the_engine_serving(engine):
    with ThreadPoolExecutor() as pool:
        stream = endless(engine)
        begin = pool.submit(engine.begin_weight_update)
        wait_until(lambda: engine._client._calls or begin.done())
        assert engine.end_weight_update()[0]
        stream.close()
        begin.result()
    stopped_by = state(engine)["stopped_by"]
    engine.end_weight_update()
    assert stopped_by == []


def test_a_refused_update_leaves_the_old_weights_serving(engine, old, new, tmp_path):
    good = [(name, tensor) for name, tensor in new.tensors.items() if name != NORM]
    for tensors, problem in [
        ([*good, ("model.nrom.weight", torch.ones(64))], "no weight 'model.nrom.weight'"),
        ([*good, (NORM, torch.ones(1))], "must be (64,)"),
        ([*good, (NORM, torch.ones(64, dtype=torch.int32))], "is torch.int32"),
        ([*good, (NORM, torch.ones(64, device="meta"))], "whole, dense tensor"),
        ([*good, good[0]], "given twice"),
        ([*good, (NORM, [1.0] * 64)], "(name, tensor) pairs"),
        ([], "no tensors"),
        (None, "(name, tensor) pairs"),
        (save(new.tensors), "(name, tensor) pairs"),
    ]:
        success, message = engine.update_weights_from_tensor(tensors, weight_version="bad")
        assert not success
        assert problem in message
    assert "load_format" in engine.update_weights_from_tensor(good, "direct")[1]
    assert "config.json is missing" in engine.update_weights_from_disk(tmp_path)[1]
    write_checkpoint(tmp_path, tokenizer=False, seed=1)
    edit_weights(tmp_path, lambda _: dict(good))
    assert f"Missing: {NORM}" in engine.update_weights_from_disk(tmp_path)[1]
    assert old.assert_served_by(engine)["weight_version"] == "old"


def test_no_request_runs_on_released_memory(engine, new):
    def assert_refused(reason):
        with pytest.raises(OverloadedError, match=reason):
            engine.generate(None, GREEDY, PROMPT)

    stream = endless(engine)
    with pytest.raises(RequestError, match="while requests run"):
        engine.release_memory_occupation()
    stream.close()
    with pytest.raises(RequestError, match="tags"):
        engine.release_memory_occupation(["weight"])
    engine.release_memory_occupation()
    engine.release_memory_occupation()
    assert_refused("weights and kv_cache is released")
    assert "memory is released" in engine.update_weights_from_tensor(new.tensors)[1]
    engine.resume_memory_occupation(["weights"])
    assert_refused("kv_cache is released")
    engine.resume_memory_occupation()
    assert engine.update_weights_from_tensor({n: t for n, t in new.tensors.items() if n != NORM})[0]
    assert_refused(f"Missing: {NORM}")
    assert engine.update_weights_from_tensor([(NORM, new.tensors[NORM])])[0]
    new.assert_served_by(engine)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_backup_brings_the_weights_back_under_paused_requests(old, platform):
    keywords = {"enable_weights_cpu_backup": True, **SAVER, **platform_keywords(platform)}
    with small_engine(old.path, **keywords) as engine:
        stream = started(engine, "in_place")
        engine.release_memory_occupation()
        late = engine.generate(None, GREEDY, PROMPT[:5], stream=True)
        engine.continue_generation()
        assert state(engine)["num_waiting_reqs"] == 2
        engine.resume_memory_occupation()
        old.assert_matches(PROMPT, last(stream))
        old.assert_matches(PROMPT[:5], last(late))
        # The cache outlives this, so recording again must write to none of its pages.
        engine.release_memory_occupation(["weights"])
        engine.resume_memory_occupation(["weights"])
        assert old.assert_served_by(engine)["cached_tokens"]
        engine.release_memory_occupation(["cuda_graph"])
        assert_at_rest(engine)


@pytest.mark.full
@pytest.mark.parametrize("platform", PLATFORMS)
def test_any_order_of_calls_under_load_changes_no_output(old, platform):
    def request(seed):
        choose = random.Random(seed).randrange
        prompt = [*PROMPT[: choose(1, 40)], choose(200)]
        params = GREEDY | {"max_new_tokens": choose(1, 12), "custom_params": {"token_ids": []}}
        names = ["disallowed_tokens"] * choose(2)
        result = engine.generate(None, params, prompt, return_logprob=True, logit_processors=names)
        return prompt, result

    keywords = {"enable_weights_cpu_backup": True, "max_total_tokens": 128, **SAVER}
    rng = random.Random(0)
    with (
        ThreadPoolExecutor(6) as pool,
        small_engine(old.path, **keywords, **platform_keywords(platform)) as engine,
    ):
        futures = [pool.submit(request, seed) for seed in range(120)]
        while not all(future.done() for future in futures):
            if rng.random() < 0.7:
                engine.pause_generation(rng.choice(["retract", "in_place"]))
                if rng.random() < 0.3:
                    engine.release_memory_occupation([rng.choice(["weights", "kv_cache"])])
                    engine.resume_memory_occupation()
            if rng.random() < 0.5:
                flush_cache = rng.random() < 0.5
                assert engine.update_weights_from_tensor(old.tensors, flush_cache=flush_cache)[0]
            engine.continue_generation()
        for future in futures:
            old.assert_matches(*future.result())
        assert_at_rest(engine)


def test_released_memory_goes_back_to_the_system(tiny_llama):
    wide = {"json_model_override_args": {"intermediate_size": 2**16}, "load_format": "dummy"}
    with small_engine(tiny_llama, **wide, **SAVER) as engine:
        weights = state(engine)["memory_usage"]["weight"] * 2**30
        held = psutil.Process().memory_info().rss
        engine.release_memory_occupation(["weights"])
        assert held - psutil.Process().memory_info().rss > 0.9 * weights > 2**26


def test_a_frozen_heap_keeps_no_dropped_recording(tiny_llama):
    class Recording:
        def __init__(self):
            self.cycle = self

    num_frozen = gc.get_freeze_count()
    with small_engine(tiny_llama, **SAVER) as engine:
        assert_at_rest(engine)
        assert gc.get_freeze_count() <= num_frozen  # The heap is the caller's to freeze.
        recording = Recording()
        dropped = weakref.ref(recording)
        gc.freeze()
        try:
            del recording
            engine.release_memory_occupation()
            assert dropped() is None
            assert gc.get_freeze_count()
        finally:
            gc.unfreeze()


def test_the_memory_saver_must_be_enabled(tiny_llama):
    with pytest.raises(ConfigurationError, match="needs enable_memory_saver"):
        small_engine(tiny_llama, enable_weights_cpu_backup=True)
    with small_engine(tiny_llama, skip_tokenizer_init=True, weight_version="v0") as engine:
        with pytest.raises(RequestError, match="needs enable_memory_saver"):
            engine.release_memory_occupation()
        assert engine.generate(None, GREEDY, PROMPT)["meta_info"]["weight_version"] == "v0"
    with pytest.raises(EngineError, match="shut down"):
        engine.update_weights_from_tensor({NORM: torch.ones(64)})


@pytest.mark.parametrize(
    "shared_engine", ["cpu", pytest.param("deferred", marks=pytest.mark.full)], indirect=True
)
def test_updates_from_a_trainers_group(engine, old, new, tmp_path, monkeypatch):
    def update(file):
        print(file, file=trainer.stdin, flush=True)
        names, tensors = zip(*sorted(load_file(file).items()), strict=True)
        dtypes, shapes = [t.dtype for t in tensors], [t.shape for t in tensors]
        return engine.update_weights_from_distributed(names, dtypes, shapes)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    port = free_port()
    group = "127.0.0.1", port, 1, 2, "weight_update_group"
    assert "Use gloo" in engine.init_weights_update_group(*group)[1]
    assert "gloo, nccl" in engine.init_weights_update_group(*group, backend="mpi")[1]
    assert "no group" in engine.destroy_weights_update_group()[1]
    assert "one item for each" in engine.update_weights_from_distributed([NORM], [], [])[1]
    script = Path(__file__).parents[1] / "support" / "trainer.py"
    command = [sys.executable, "-P", script, str(port), "gloo"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as trainer:
        try:
            success, message = engine.init_weights_update_group(*group, backend="gloo")
            assert success, message
            assert "exists" in engine.init_weights_update_group(*group, backend="gloo")[1]
            save_file(new.tensors | {"stray": torch.ones(2)}, tmp_path / "bad")
            assert "no weight 'stray'" in update(tmp_path / "bad")[1]
            old.assert_served_by(engine)
            assert update(new.file)[0]
            new.assert_served_by(engine)
            assert not torch.distributed.is_initialized()
            if engine.get_server_info()["device"] == "cpu":
                too_large = engine.update_weights_from_distributed([NORM], ["int8"], [[2**60]])
                assert "is gone" in too_large[1]
        finally:
            trainer.kill()
    success, message = engine.update_weights_from_distributed([NORM], ["float32"], [[64]])
    assert not success
    assert "no group" in message or "broke off" in message
    new.assert_served_by(engine)


def test_a_port_that_stays_silent_does_not_hang_the_loop(tiny_llama):
    with (
        small_engine(tiny_llama, dist_timeout=0.2, **SAVER) as engine,
        ThreadPoolExecutor() as pool,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        group = *silent.getsockname(), 1, 2
        joining = pool.submit(engine.init_weights_update_group, *group, backend="gloo")
        assert "can't be joined" in joining.result(60)[1]
        assert_at_rest(engine)
