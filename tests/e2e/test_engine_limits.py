"""The bounds on queues, steps and directories."""

import threading
from types import SimpleNamespace

import pytest

from graftwork.api import (
    ConfigurationError,
    EngineError,
    OverloadedError,
    PlatformProvider,
    Provider,
    RequestError,
    hookimpl,
)
from graftwork_hardware_cpu.platform import CpuPlatform
from tests.support import pacing
from tests.support.engines import (
    ENDLESS,
    GREEDY,
    PROMPT,
    ROOMY,
    assert_at_rest,
    plain_request,
    platform_keywords,
    small_engine,
    state,
    wait_until,
)
from tests.support.pacing import SLOW

BARE = {"skip_tokenizer_init": True}


def test_a_full_queue_refuses_at_once(tiny_llama):
    limits = {"max_running_requests": 2, "max_queued_requests": 1}
    with small_engine(tiny_llama, plugins=[pacing], **limits, **BARE, **ROOMY) as engine:
        assert len(engine.generate(None, GREEDY, [PROMPT] * 3)) == 3
        with pytest.raises(OverloadedError, match="max_queued_requests=1"):
            engine.generate(None, GREEDY | {"n": 4}, PROMPT)
        long = ENDLESS | {"max_new_tokens": 20000}
        streams = [engine.generate(None, long, PROMPT, stream=True, **SLOW) for _ in range(3)]
        with pytest.raises(OverloadedError):
            engine.generate(None, GREEDY, PROMPT, stream=True)
        wait_until(lambda: state(engine)["num_running_reqs"] == 2)
        now = state(engine)
        assert (now["num_waiting_reqs"], now["num_waiting_tokens"]) == (1, len(PROMPT))
        assert now["num_used_tokens"] == now["num_used_pages"] * 16 > 0
        for stream in streams:
            stream.close()

        # While nothing can start, free rows don't lengthen the queue.
        engine.pause_generation()
        queued = engine.generate(None, GREEDY, PROMPT, stream=True)
        with pytest.raises(OverloadedError, match="queue is full"):
            plain_request(engine)
        engine.continue_generation()
        assert list(queued)[-1]["output_ids"] == plain_request(engine)
        assert_at_rest(engine)


@pytest.mark.parametrize(
    ("platform", "option", "steps"),
    [
        ("cpu", {"prefill_only_one_req": True}, 4),
        ("deferred", {"prefill_max_requests": 2}, 2),
        ("cpu", {"max_prefill_tokens": 2 * len(PROMPT)}, 2),
    ],
)
def test_prompts_in_one_step(tiny_llama, platform, option, steps):
    keywords = {"max_running_requests": 4, **option, **BARE, **platform_keywords(platform)}
    with small_engine(tiny_llama, **keywords) as engine:
        engine.generate(None, {"max_new_tokens": 1}, [PROMPT] * 4)
        assert state(engine)["num_steps"] == steps


def test_routing_arguments_in_sglangs_positions(tiny_llama):
    leading = [None, GREEDY, PROMPT, None, None, None, False, *[None] * 5, False, False]
    with small_engine(tiny_llama, **BARE) as engine:
        result = engine.generate(*leading, None, None, None, 0, routed_dp_rank=0)
        assert result["output_ids"] == plain_request(engine)
        names = ["bootstrap_host", "bootstrap_port", "bootstrap_room", "data_parallel_rank"]
        for place, name in enumerate(names):
            with pytest.raises(RequestError, match=name):
                engine.generate(*leading, *[None] * place, 1)
        with pytest.raises(RequestError, match="routed_dp_rank"):
            engine.generate(*leading, routed_dp_rank=1)


def test_the_watchdog_ends_a_stuck_step_but_not_a_pause(tiny_llama):
    unstuck = threading.Event()

    class Stuck:
        @hookimpl
        def graftwork_logit_processors(self):
            yield Provider("stuck", lambda context: unstuck.wait(60))

    with small_engine(tiny_llama, plugins=[Stuck()], watchdog_timeout=0.5, **BARE) as engine:
        engine.pause_generation()
        stream = engine.generate(None, GREEDY, PROMPT, logit_processors=["stuck"], stream=True)
        unstuck.wait(0.8)
        assert engine.is_alive
        engine.continue_generation()
        try:
            with pytest.raises(EngineError, match=r"watchdog_timeout \(0.5 s\)"):
                list(stream)
        finally:
            unstuck.set()
        assert not engine.is_alive


@pytest.mark.parametrize("after_a_request", [False, True])
def test_the_watchdog_ends_a_stuck_weight_update(tiny_llama, monkeypatch, after_a_request):
    def hang(*_):
        clock.now += 2
        unstuck.wait(60)

    # No time passes in the request's steps, however slow they are.
    unstuck, clock = threading.Event(), SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("graftwork.runner.watchdog.time", clock)
    monkeypatch.setattr("graftwork.runner.rollouts.memory.Memory.write", hang)
    with small_engine(tiny_llama, watchdog_timeout=1, dist_timeout=0.1, **BARE, **ROOMY) as engine:
        if after_a_request:
            long = ENDLESS | {"max_new_tokens": 20000}
            stream = engine.generate(None, long, PROMPT, stream=True)
            next(stream)
            threading.Timer(0.2, stream.close).start()
        try:
            with pytest.raises(EngineError, match=r"weight update.*watchdog_timeout.*\(1.2 s\)"):
                engine.update_weights_from_disk(tiny_llama)
        finally:
            unstuck.set()
        assert not engine.is_alive


def test_the_operator_bounds_n_and_stops(tiny_llama):
    at_limits = GREEDY | {"n": 2, "stop": ["xyz"] * 40, "stop_regex": ["x+yz"] * 40}
    with small_engine(tiny_llama, max_n=2, max_stops=40) as engine:
        assert len(engine.generate("Hi", at_limits)) == 2
        for name, value in (("n", 3), ("stop", ["x"] * 41), ("stop_regex", ["x"] * 41)):
            with pytest.raises(RequestError, match=rf"{name} can .* at most (2|40) \(see max_"):
                engine.generate("Hi", at_limits | {name: value})
    with pytest.raises(ConfigurationError, match=r"preferred_sampling_params.*max_n"):
        small_engine(tiny_llama, max_n=2, preferred_sampling_params={"n": 3})


def test_the_platform_gets_cache_dir(tiny_llama, tmp_path):
    seen = []

    class Spy:
        @hookimpl
        def graftwork_platforms(self):
            prefers = {"attention": ["torch_native"], "kernels": ["torch"], "sampler": ["torch"]}
            yield PlatformProvider(
                "spy", lambda c: seen.append(c) or CpuPlatform(c), prefers=prefers
            )

    directory = tmp_path / "new" / "kernels"
    small_engine(tiny_llama, plugins=[Spy()], device="spy", cache_dir=directory, **BARE).shutdown()
    assert seen[0].cache_dir == directory
    assert directory.is_dir()
    (tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match="cache_dir must be a directory"):
        small_engine(tiny_llama, cache_dir=tmp_path / "file", **BARE)


@pytest.mark.parametrize("in_process", [True, False])
def test_an_empty_directory_lacks_its_config(tmp_path, in_process):
    with pytest.raises(ConfigurationError, match=r"config\.json is missing"):
        small_engine(tmp_path, in_process=in_process)
