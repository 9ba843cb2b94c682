"""Two replicas behind two HTTP workers."""

import pytest

from tests.e2e.test_server_workers import Line, http_processes
from tests.support.engines import wait_until
from tests.support.processes import is_running
from tests.support.replicas import replica_processes
from tests.support.servers import Server
from tests.support.telemetry import Scrape

SHORT = {"sampling_params": {"max_new_tokens": 2, "ignore_eos": True}}
LONG = {"input_ids": [1], "sampling_params": {"max_new_tokens": 50000, "ignore_eos": True}}
FLAGS = [
    *("--dp", "2", "--load-balance-method", "prefix_aware", "--tokenizer-worker-num", "2"),
    *("--json-model-override-args", '{"max_position_embeddings": 60000}'),
    *("--max-total-tokens", "60000", "--enable-metrics"),
]


@pytest.mark.full
def test_workers_share_the_replicas_and_outlive_one(tiny_llama, tmp_path):
    with Server(tmp_path, tiny_llama, *FLAGS) as server:
        server.ready()
        everything, replicas = server.children(), replica_processes(server.process.pid)
        lines = [Line(server, process) for process in http_processes(server)]
        assert len(lines) == 2

        # What one worker sent, the other's request finds in the cache.
        prompts = [[first] * 100 for first in (5, 6)]
        first, again = (
            [line.call("/generate", input_ids=ids, **SHORT)["meta_info"] for ids in order]
            for line, order in zip(lines, (prompts, prompts[::-1]), strict=True)
        )
        assert {meta["dp_rank"] for meta in first} == {0, 1}
        assert [meta["dp_rank"] for meta in again[::-1]] == [meta["dp_rank"] for meta in first]
        assert [meta["cached_tokens"] for meta in again] == [96, 96]

        def running():
            return {
                load["dp_rank"]: load["num_reqs"] for load in server.http.get("/get_load").json()
            }

        lines[0].send(
            "/v1/completions",
            prompt=[1],
            max_tokens=50000,
            ignore_eos=True,
            rid="x",
            data_parallel_rank=1,
        )
        wait_until(lambda: running() == {0: 0, 1: 1})
        [load] = server.http.get("/v1/loads?dp_rank=1").json()["loads"]
        assert load["num_running_reqs"] == 1
        lines[1].call("/abort_request", rid="x")
        assert lines[0].read()["choices"][0]["finish_reason"] == "abort"
        assert server.post("/generate", **LONG, routed_dp_rank=2).status_code == 400
        assert server.http.get("/server_info").json()["dp_size"] == 2

        for line in lines:
            line.send("/generate", **LONG, routed_dp_rank=0)
        wait_until(lambda: running() == {0: 2, 1: 0})
        replicas[0].kill()
        for line in lines:
            assert "Replica 0 has stopped" in str(line.read(500))
            for path in ("/health", "/health_generate"):
                assert line.get(path) == {"status": "degraded", "lost_replicas": [0]}
            assert (
                line.call("/generate", input_ids=prompts[0], **SHORT)["meta_info"]["dp_rank"] == 1
            )
            scrape = Scrape(line.get("/metrics"))
            assert [scrape("replica_up", dp_rank=rank) for rank in "01"] == [0, 1]
            line.close()
        assert running() == {1: 0}
        assert "Traceback" not in server.log
    assert not any(map(is_running, everything))
