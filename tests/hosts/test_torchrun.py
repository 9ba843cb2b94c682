"""Ranks under the real torchrun. Its store listens on every interface, hence the namespaces."""

import json

import pytest

from tests.support.engines import GREEDY, PROMPT
from tests.support.namespaces import joined_pair, loopback_only
from tests.support.nodes import Program, serve_flags
from tests.support.reference import Reference
from tests.support.replicas import replica_processes

pytestmark = pytest.mark.full

TORCHRUN = ["-m", "torch.distributed.run"]
ON_LOOPBACK = [*TORCHRUN, "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
SCRIPT = """
import json, sys
from graftwork import Engine

for _ in range(2):
    options = {"device": "cpu", "max_total_tokens": 4096}
    with Engine(model_path=sys.argv[1], tp_size=2, rank_launcher="torchrun", **options) as engine:
        if engine.is_alive:
            result = engine.generate(None, *json.loads(sys.argv[2]), return_logprob=True)
            print("result", json.dumps(result), flush=True)
"""


def serve(model):
    return serve_flags(model, "--tp", 2, "--rank-launcher", "torchrun")


def test_two_ranks_on_loopback_match_transformers_and_drain(tiny_llama, tmp_path):
    with loopback_only() as namespace:
        arguments = [*ON_LOOPBACK, *serve(tiny_llama)]
        job = Program(namespace, tmp_path / "job.log", arguments, GRAFTWORK_CLUSTER_SECRET="")
        job.wait_for()
        job.assert_matches_transformers(tiny_llama)
        ours = {address for address, _ in namespace.listeners(except_pid=job.process.pid)}
        assert ours == {"127.0.0.1"}
        with job.stream(GREEDY | {"max_new_tokens": 100}) as last_event:
            job.terminate()
            assert len(last_event()["output_ids"]) == 100
        job.status()
        assert "graftwork: " not in job.log


def test_two_hosts_match_transformers_and_end_with_a_rank(tiny_llama, tmp_path):
    with joined_pair() as pair:
        jobs = []
        for rank, namespace in enumerate(pair):
            place = ["--nnodes", 2, "--node-rank", rank, "--master-addr", pair[0].address]
            arguments = [*TORCHRUN, *place, *serve(tiny_llama)]
            jobs.append(Program(namespace, tmp_path / f"node{rank}.log", arguments))
        jobs[0].wait_for()
        jobs[0].assert_matches_transformers(tiny_llama)
        assert jobs[1].http.get("/health").status_code == 200
        with jobs[0].stream() as last_event:
            jobs[1].processes("graftwork.ranks")[0].kill()
            assert "Rank 1 was killed" in last_event()["error"]["message"]
        assert all(job.status() for job in jobs)


def test_dp_attention_on_two_hosts_matches_transformers(variant, tmp_path):
    flags = [*serve(path := variant("qwen3_moe")), "--dp", 2, "--enable-dp-attention"]
    with joined_pair() as pair:
        jobs = []
        for rank, namespace in enumerate(pair):
            place = ["--nnodes", 2, "--node-rank", rank, "--master-addr", pair[0].address]
            jobs.append(Program(namespace, tmp_path / f"{rank}.log", [*TORCHRUN, *place, *flags]))
        jobs[0].wait_for()
        jobs[0].assert_matches_transformers(path)
        with jobs[0].stream(routed_dp_rank=0) as last_event:
            replica_processes(jobs[1].process.pid)[1].kill()
            assert "has stopped" in last_event()["error"]["message"]
        assert all(job.status() for job in jobs)


def test_replicas_on_loopback_match_transformers_and_outlive_each_other(tiny_llama, tmp_path):
    flags = serve_flags(tiny_llama, "--dp", 2, "--rank-launcher", "torchrun")
    with loopback_only() as namespace:
        job = Program(namespace, tmp_path / "job.log", [*ON_LOOPBACK, *flags])
        job.wait_for()
        job.assert_matches_transformers(tiny_llama)
        with job.stream(routed_dp_rank=1) as last_event:
            replica_processes(job.process.pid)[1].kill()
            assert "Replica 1 has stopped" in last_event()["error"]["message"]
        job.assert_matches_transformers(tiny_llama)
        job.terminate()
        job.status()


def test_a_script_builds_one_engine_after_another(tiny_llama, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with loopback_only() as namespace:
        arguments = [*ON_LOOPBACK, script, tiny_llama, json.dumps([GREEDY, PROMPT])]
        job = Program(namespace, tmp_path / "job.log", arguments)
        assert job.status(240) == 0, job.log
    results = [line[7:] for line in job.log.splitlines() if line.startswith("result ")]
    assert len(results) == 2
    for result in results:
        Reference(tiny_llama).assert_matches(PROMPT, json.loads(result))


def test_another_command_runs_on_the_first_rank_alone(tiny_llama, tmp_path):
    body = {"input_ids": PROMPT, "sampling_params": GREEDY}
    request = {"custom_id": "one", "method": "POST", "url": "/generate", "body": body}
    (requests := tmp_path / "in.jsonl").write_text(json.dumps(request))
    batch = ["-m", "graftwork", "batch", requests, "-o", tmp_path / "out.jsonl"]
    flags = ["--model", tiny_llama, "--device", "cpu", "--tp", 2, "--rank-launcher", "torchrun"]
    with loopback_only() as namespace:
        job = Program(namespace, tmp_path / "job.log", [*ON_LOOPBACK, *batch, *flags])
        assert job.status(240) == 0, job.log
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 1
