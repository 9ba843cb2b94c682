"""A server under mixed traffic and control calls stays right, and loses no page or memory.

`GRAFTWORK_SOAK_SECONDS` shortens it, and `GRAFTWORK_SOAK_FLAGS` adds flags such as `--tp-size 2`.
"""

import os
import shlex
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from statistics import median

import psutil
import pytest

from tests.soak.operators import AdapterKeeper, Trainer
from tests.soak.users import User
from tests.soak.world import ADAPTERS, World
from tests.support import small_budget
from tests.support.servers import Server

SECONDS = float(os.environ.get("GRAFTWORK_SOAK_SECONDS", 20 * 60))
NUM_USERS = 10
NUM_SAMPLES = 60
KEY = "soak"
FLAGS = f"""
    --plugins {small_budget.__name__} --device overlapping --dtype float32 --admin-api-key {KEY}
    --page-size 4 --max-total-tokens 256 --chunked-prefill-size 32 --max-running-requests 6
    --schedule-conservativeness 0 --enable-priority-scheduling --enable-hierarchical-cache
    --speculative-algorithm STANDALONE --speculative-num-steps 3 --no-speculative-adaptive
    --max-loras-per-batch 2 --max-loaded-loras 3 --grammar-cache-mb 8 --weight-version 0
    --enable-memory-saver --enable-weights-cpu-backup --enable-metrics
    {os.environ.get("GRAFTWORK_SOAK_FLAGS", "")}
"""
MUST_HAPPEN = {
    *("answers", "with_adapter", "with_grammar", "aborted", "disconnects", "bad_requests"),
    *("device_hits", "host_hits", "retractions", "drafts_accepted"),
    *("adapter_changes", "weight_updates", "pauses"),
}
MOST_GROWTH = {"MiB": 1.5, "files": 16, "threads": 16}
"""Of each process, from the second quarter of the run to the last. The first fills its caches."""


def measure(server):
    sample = {}
    for process in (psutil.Process(server.process.pid), *server.children()):
        with suppress(psutil.NoSuchProcess):  # Those that compile grammars come and go.
            sample[process.pid] = {
                "MiB": round(process.memory_info().rss / 2**20, 1),
                "files": process.num_fds(),
                "threads": process.num_threads(),
            }
    return sample


def quarters(samples):
    """For each process that lasted and each measure, the median of every quarter of the run."""
    size = len(samples) // 4
    parts = [samples[start : start + size] for start in range(0, 4 * size, size)]
    return {
        (pid, unit): [median(sample[pid][unit] for sample in part) for part in parts]
        for pid in sorted(set.intersection(*map(set, samples)))
        for unit in MOST_GROWTH
    }


def soak(world, server):
    users = [User(world, server, seed) for seed in range(NUM_USERS)]
    actors = [*users, AdapterKeeper(world, server), Trainer(world, server)]
    samples, start = [], time.monotonic()
    with ThreadPoolExecutor(len(actors)) as threads:
        acting = [threads.submit(actor.run) for actor in actors]
        try:
            for index in range(1, NUM_SAMPLES + 1):
                due = start + SECONDS * index / NUM_SAMPLES - time.monotonic()
                for failed in wait(acting, max(due, 0), FIRST_COMPLETED).done:
                    failed.result()
                samples.append(measure(server))
        finally:
            world.done.set()
    for actor in acting:
        actor.result()
    return samples


@pytest.mark.full
@pytest.mark.timeout(SECONDS + 400)
def test_the_soak(tiny_llama, tmp_path_factory, tmp_path):
    world = World(tiny_llama, tmp_path_factory.mktemp)
    adapters = [f"{name}={world.adapter_path(name)}" for name in ADAPTERS]
    flags = [*shlex.split(FLAGS), "--speculative-draft-model-path", tiny_llama]
    with Server(tmp_path, tiny_llama, *flags, "--lora-paths", *adapters) as server:
        server.ready().http.headers["Authorization"] = f"Bearer {KEY}"
        usage = quarters(soak(world, server))
        print(dict(world.tally), *usage.items(), sep="\n")
        assert server.wait_for_requests(running=0)["num_used_pages"] == 0
        server.http.post("/flush_cache").raise_for_status()
        end = server.state()
        assert end["num_free_pages"] == end["num_pages"]
        assert (end["num_cached_host_pages"], end["num_tier_transfers"]) == (0, 0)
        for name in ADAPTERS:  # It would wait for a request that still counted as a user.
            server.call("/unload_lora_adapter", lora_name=name)
        assert "Traceback" not in server.log
    assert {event for event in MUST_HAPPEN if not world.tally[event]} == set()
    assert {key: m for key, m in usage.items() if m[3] - m[1] > MOST_GROWTH[key[1]]} == {}
