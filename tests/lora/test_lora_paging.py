"""More adapters than slots, while they come and go."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from peft import get_peft_model_state_dict

from graftwork.api import RequestError
from graftwork_lora_torch import reading
from graftwork_lora_torch.slots import Slots
from tests.support.adapters import MIXED, Tuned, altered, check_mixed, lora_paths
from tests.support.engines import (
    ENDLESS,
    GREEDY,
    PROMPT,
    ROOMY,
    assert_at_rest,
    small_engine,
    state,
    wait_until,
)
from tests.support.reference import LOGPROBS

OTHER_POLICIES = ("fcfs", "random", "lpm", "dfs-weight")
SHORT = GREEDY | {"max_new_tokens": 3}


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def ask(engine, name, params=SHORT, **keywords):
    return engine.generate(input_ids=PROMPT, sampling_params=params, lora_path=name, **keywords)


def test_200_adapters_pass_through_4_slots(tiny_llama, mixed, tmp_path, threads):
    kinds = [Tuned(mixed[None], tmp_path / k, **MIXED[k]) for k in ("rslora", "patterns", "layer")]

    def reference(number):
        kinds[number % 3].randomize(number)
        return kinds[number % 3]

    def write(number):
        tuned = reference(number)
        stored = get_peft_model_state_dict(tuned.model, save_embedding_layers=False)
        return altered(tuned.path, tmp_path / str(number), lambda _: stored)

    def come_and_go():
        rounds = 0
        while not rounds or not done.is_set():
            name = list(MIXED)[rounds % len(MIXED)]
            assert engine.load_lora_adapter("guest", mixed[name].path).success
            check_mixed(engine, {"guest": mixed[name], None: mixed[None]}, [PROMPT], 2)
            assert engine.unload_lora_adapter("guest").success
            rounds += 1

    def user(numbers):
        names, prompts = list(map(str, numbers)), [PROMPT] * len(numbers)
        return engine.generate(None, SHORT, prompts, lora_path=names, **LOGPROBS)

    paths, done = {str(number): write(number) for number in range(200)}, threading.Event()
    order = random.Random(0).sample([*range(200), *range(40)], 240)
    options = {"max_loras_per_batch": 4, "max_loaded_loras": 50, "skip_tokenizer_init": True}
    with small_engine(tiny_llama, lora_paths=paths, **options) as engine:
        guest = threads.submit(come_and_go)
        try:
            batches = list(threads.map(user, [order[i : i + 6] for i in range(0, 240, 6)]))
        finally:
            done.set()
        guest.result()
        assert_at_rest(engine)
    for number, result in zip(order, (r for batch in batches for r in batch), strict=True):
        reference(number).assert_matches(PROMPT, result)


def test_unloading_waits_for_live_users_alone(tiny_llama, mixed, threads):
    options = {"max_running_requests": 4, "max_loras_per_batch": 2, **ROOMY}
    with small_engine(tiny_llama, lora_paths=lora_paths(mixed), **options) as engine:
        assert len(ask(engine, "all", SHORT | {"n": 3})) == 3
        with pytest.raises(RequestError):
            ask(engine, "all", {"max_new_tokens": 10**6})
        with pytest.raises(RequestError):  # By then the first has its adapter.
            engine.generate(None, ENDLESS, [PROMPT] * 2, lora_path=["all", "absent"])
        live = [ask(engine, name, ENDLESS, stream=True) for name in ("all", "all", "rslora")]
        for stream in live:
            next(stream)
        ask(engine, "layer", ENDLESS, stream=True).close()  # It was waiting for a slot.
        assert engine.unload_lora_adapter("layer").success

        unloading = threads.submit(engine.unload_lora_adapter, "all")
        wait_until(lambda: "all" not in engine.list_lora_adapters())
        with pytest.raises(RequestError, match="No LoRA adapter named"):
            ask(engine, "all")
        live[0].close()
        check_mixed(engine, {name: mixed[name] for name in (None, "rslora")}, [PROMPT], 2)
        assert not unloading.done()
        live[1].close()
        assert unloading.result(30).success
        check_mixed(engine, {"patterns": mixed["patterns"]}, [PROMPT], 2)  # Its slot is free.
        live[2].close()
        assert_at_rest(engine)


@contextmanager
def steady_traffic(engine, threads, name, **keywords):
    """Requests that overlap, so that one always runs and others wait."""

    def user():
        while not done.is_set():
            ask(engine, name, GREEDY | {"max_new_tokens": 20}, **keywords)

    done = threading.Event()
    users = [threads.submit(user) for _ in range(5)]
    try:
        wait_until(lambda: state(engine)["num_waiting_reqs"] >= 2)
        yield
    finally:
        done.set()
        for each in users:
            each.result(30)


@pytest.mark.parametrize(
    "policy", ["lof", *(pytest.param(name, marks=pytest.mark.full) for name in OTHER_POLICIES)]
)
def test_a_popular_adapter_gives_up_the_only_slot(tiny_llama, mixed, threads, policy):
    options = {"max_loras_per_batch": 1, "max_running_requests": 2, "schedule_policy": policy}
    paths, params = lora_paths(mixed), GREEDY | {"max_new_tokens": 20}
    with (
        small_engine(tiny_llama, lora_paths=paths, skip_tokenizer_init=True, **options) as engine,
        steady_traffic(engine, threads, "all"),
    ):
        for name in ("rslora", None):
            result = threads.submit(ask, engine, name, params, **LOGPROBS).result(30)
            mixed[name].assert_matches(PROMPT, result)


def test_a_request_that_the_policy_starves_loses_its_slot(tiny_llama, mixed, threads):
    options = {"max_loras_per_batch": 1, "max_running_requests": 1, "skip_tokenizer_init": True}
    options |= {"lora_paths": lora_paths(mixed), "enable_priority_scheduling": True}
    with small_engine(tiny_llama, **options) as engine:
        with steady_traffic(engine, threads, None, priority=5):
            humble = ask(engine, "all", priority=1, stream=True, **LOGPROBS)
            urgent = threads.submit(ask, engine, "layer", priority=9, **LOGPROBS)
            mixed["layer"].assert_matches(PROMPT, urgent.result(30))
        mixed["all"].assert_matches(PROMPT, list(humble)[-1])


@pytest.mark.parametrize(("policy", "sent"), [("lru", 4), ("fifo", 5)])
def test_which_adapter_is_evicted(tiny_llama, mixed, monkeypatch, policy, sent):
    slots, write = [], Slots.write
    monkeypatch.setattr(Slots, "write", lambda *given: (slots.append(given[1]), write(*given)))
    options = {"max_loras_per_batch": 3, "lora_eviction_policy": policy, "enable_lora": True}
    with small_engine(tiny_llama, skip_tokenizer_init=True, **options) as engine:
        for name in "pabc":
            assert engine.load_lora_adapter(name, mixed["all"].path, pinned=name == "p").success
        for name in "pabacap":
            ask(engine, name)
    assert (len(slots), slots.count(slots[0])) == (sent, 1)


def test_slow_and_changed_files_hold_up_nobody_else(
    tiny_llama, mixed, tmp_path, monkeypatch, threads
):
    paths = {"a": altered(mixed["all"].path, tmp_path), "b": mixed["layer"].path}
    options = {"max_loras_per_batch": 1, "max_loaded_loras": 1, "skip_tokenizer_init": True}
    with small_engine(tiny_llama, lora_paths=paths, **options) as engine:
        ask(engine, "b")
        reads, arrived, open_now = threading.Semaphore(0), threading.Event(), reading.open_adapter

        def open_slowly(*arguments):
            reads.release()
            assert arrived.wait(30)
            return open_now(*arguments)

        monkeypatch.setattr(reading, "open_adapter", open_slowly)
        altered(mixed["all"].path, tmp_path, lora_alpha=3)
        loading = threads.submit(engine.load_lora_adapter, "c", mixed["all"].path)
        evicted = threads.submit(ask, engine, "a")
        assert all(reads.acquire(timeout=30) for _ in range(2))
        assert len(ask(engine, None)["output_ids"]) == 3
        arrived.set()
        assert loading.result(30).success
        with pytest.raises(RequestError, match="'a' have changed"):
            evicted.result(30)
        check_mixed(engine, {"b": mixed["layer"], "c": mixed["all"]}, [PROMPT], 2)


def test_an_adapter_is_read_again_from_where_it_was_and_behind_no_load(
    tiny_llama, mixed, tmp_path, monkeypatch, threads
):
    (latest := tmp_path / "latest").symlink_to(mixed["all"].path)
    reads, arrived, open_now = threading.Semaphore(0), threading.Event(), reading.open_adapter

    def open_slowly(folder):
        if folder.name == "rslora":
            reads.release()
            assert arrived.wait(30)
        return open_now(folder)

    monkeypatch.setattr(reading, "open_adapter", open_slowly)
    options = {"max_loras_per_batch": 1, "max_loaded_loras": 1, "skip_tokenizer_init": True}
    options |= {"lora_paths": {"a": latest, "b": mixed["layer"].path}, "max_lora_rank": 16}
    with small_engine(tiny_llama, **options) as engine:
        ask(engine, "b")
        latest.unlink()
        latest.symlink_to(mixed["layer"].path)
        loads = [threads.submit(engine.load_lora_adapter, n, mixed["rslora"].path) for n in "wxyz"]
        assert all(reads.acquire(timeout=30) for _ in loads)
        result = threads.submit(ask, engine, "a", **LOGPROBS).result(20)
        arrived.set()
        assert all(load.result(30).success for load in loads)
    mixed["all"].assert_matches(PROMPT, result)
