"""One model served from two network namespaces, and each way in which that can end."""

import time

import pytest

from tests.support.engines import GREEDY, wait_until
from tests.support.nodes import HTTP_PORT, MEETING_PORT, SECRET, two_nodes

pytestmark = pytest.mark.full

LONG = GREEDY | {"max_new_tokens": 200}


def test_two_hosts_match_transformers_and_drain(tiny_llama, tmp_path):
    """With two ranks each. Only node 0 is told to stop."""
    with two_nodes(tmp_path, tiny_llama, tp_size=4) as (first, second):
        second.wait_for("Answering probes")
        assert second.http.get("/health").status_code == 503
        first.wait_for()
        first.assert_matches_transformers(tiny_llama)
        assert [len(node.processes("graftwork.ranks")) for node in (first, second)] == [1, 2]

        for path in ("/health", "/health_generate", "/ping", "/ready"):
            assert second.http.get(path).status_code == 200
        refusal = second.http.post("/generate", json={"text": "Hello"})
        assert refusal.status_code == 404
        assert "Send requests to node 0" in refusal.text

        assert (first.namespace.address, MEETING_PORT) in first.namespace.listeners()
        for node in (first, second):
            others = node.namespace.listeners() - {("127.0.0.1", HTTP_PORT)}
            assert {address for address, _ in others} == {node.namespace.address}
        info = first.http.get("/server_info")
        assert (info.json()["nnodes"], info.json()["tp_size"]) == (2, 4)

        with first.stream(GREEDY | {"max_new_tokens": 30}) as last_event:
            first.terminate()
            assert len(last_event()["output_ids"]) == 30
        assert (first.status(), second.status()) == (0, 0)
        logs = first.log + second.log
        assert SECRET not in logs + info.text
        assert not [word for word in ("ERROR", "WARNING", "Traceback") if word in logs], logs


def test_dp_attention_on_two_hosts_matches_transformers_and_ends_with_a_node(variant, tmp_path):
    layout = ["--dp", 4, "--enable-dp-attention", "--ep", 4]
    with two_nodes(tmp_path, path := variant("deepseek_v3"), *layout, tp_size=4) as nodes:
        nodes[0].wait_for()
        for _ in range(2):  # Which brings each replica's turn.
            nodes[0].assert_matches_transformers(path)
        for node in nodes:
            others = node.namespace.listeners() - {("127.0.0.1", HTTP_PORT)}
            assert {address for address, _ in others} == {node.namespace.address, "127.0.0.1"}
        with nodes[0].stream() as last_event:
            nodes[1].processes("serve")[0].kill()
            assert "Node 1 has gone" in last_event()["error"]["message"]
        assert all(node.status(15) for node in nodes)


def test_replicas_on_two_hosts_match_transformers_and_drain(tiny_llama, tmp_path):
    with two_nodes(tmp_path, tiny_llama, "--dp", 2) as (first, second):
        first.wait_for()
        first.assert_matches_transformers(tiny_llama)
        exposed = [
            {place for place in node.namespace.listeners() if place[0] != "127.0.0.1"}
            for node in (first, second)
        ]
        assert exposed == [{(first.namespace.address, MEETING_PORT)}, set()]
        with first.stream(LONG, routed_dp_rank=1) as last_event:
            second.terminate()
            assert len(last_event()["output_ids"]) == LONG["max_new_tokens"]
        assert (first.status(), second.status()) == (0, 0)
        logs = first.log + second.log
        assert not [word for word in ("ERROR", "WARNING", "Traceback") if word in logs], logs


@pytest.mark.parametrize("is_cut", [True, False], ids=["cut off", "killed"])
def test_a_lost_host_takes_only_its_replica(tiny_llama, tmp_path, is_cut):
    flags = ["--dp", 2, "--node-silence-timeout", 3]
    with two_nodes(tmp_path, tiny_llama, *flags, tp_size=1) as (first, second):
        first.wait_for()
        with first.stream(routed_dp_rank=1) as last_event:
            first.namespace.cut() if is_cut else kill_all(second)
            assert "Replica 1 has stopped. Node 1 has " in last_event()["error"]["message"]
        assert second.status(15)
        assert first.http.get("/health").json() == {"status": "degraded", "lost_replicas": [1]}
        first.assert_matches_transformers(tiny_llama)
        first.terminate()
        assert first.status() == 0


@pytest.mark.parametrize("signalled", [[1], [1, 0, 1, 0]], ids=["node 1", "both, twice"])
def test_sigterm_elsewhere_drains_too(tiny_llama, tmp_path, signalled):
    with two_nodes(tmp_path, tiny_llama) as nodes:
        nodes[0].wait_for()
        with nodes[0].stream(LONG) as last_event:
            for rank in signalled:
                for process in nodes[rank].namespace.processes():  # As Slurm does.
                    process.terminate()
                wait_until(lambda: "Shutting down" in nodes[0].log)
            assert len(last_event()["output_ids"]) == LONG["max_new_tokens"]
        assert [node.status() for node in nodes] == [0, 0]


def kill_all(node):
    for process in node.namespace.processes():
        process.kill()


def kill(module):
    return lambda node: node.processes(module)[0].kill()


@pytest.mark.parametrize(
    ("victim", "harm", "cause"),
    [
        (1, kill("graftwork.ranks"), "Node 1: Rank 1 was killed by signal 9"),
        (0, kill("graftwork.worker"), "Node 0: The step loop was killed"),
        (1, kill("serve"), "Node 1 has gone"),
        (0, kill("serve"), "Node 0 has gone"),
        (1, kill_all, "Node 1 has gone"),
    ],
    ids=["rank 1", "rank 0", "server 1", "server 0", "all of node 1"],
)
def test_a_kill_fails_requests_and_ends_both_nodes(tiny_llama, tmp_path, victim, harm, cause):
    with two_nodes(tmp_path, tiny_llama) as nodes:
        nodes[0].wait_for()
        with nodes[0].stream() as last_event:
            harm(nodes[victim])
            started = time.monotonic()
            event = last_event()
            assert time.monotonic() - started < 5
        if cause != "Node 0 has gone":
            assert cause in event["error"]["message"]
        assert all(node.status(15) for node in nodes)
        assert cause in nodes[1 - victim].log


@pytest.mark.parametrize("is_busy", [True, False], ids=["busy", "idle"])
def test_a_silent_cut_ends_both_nodes(tiny_llama, tmp_path, is_busy):
    with two_nodes(tmp_path, tiny_llama, "--node-silence-timeout", 3) as (first, second):
        first.wait_for()
        if is_busy:
            with first.stream() as last_event:
                first.namespace.cut()
                started = time.monotonic()
                assert "Node 1 has been out of reach" in last_event()["error"]["message"]
                assert time.monotonic() - started < 6
        else:
            time.sleep(5)  # Saying nothing is not silence.
            assert [node.http.get("/health").status_code for node in (first, second)] == [200, 200]
            first.namespace.cut()
        assert (first.status(15), second.status(15)) == (1, 1)
        assert "Node 0 has been out of reach" in second.log


def test_a_rank_that_dies_while_loading_ends_both_nodes(tiny_llama, tmp_path):
    with two_nodes(tmp_path, tiny_llama) as (first, second):
        wait_until(lambda: second.processes("graftwork.ranks"))[0].kill()
        assert (first.status(), second.status()) == (1, 1)
        assert "Node 1: Rank 1 was killed by signal 9" in first.log


@pytest.mark.parametrize("dp_size", [1, 2])
def test_ranks_that_a_firewall_keeps_apart_time_out(tiny_llama, tmp_path, dp_size):
    with two_nodes(tmp_path, tiny_llama, "--dist-timeout", 15, "--dp", dp_size) as nodes:
        for node in nodes:
            node.namespace.firewall(open_port=MEETING_PORT)
        for node in nodes:
            assert node.status(120) == 1
            assert "Open every TCP port between the nodes" in node.log


def test_a_difference_is_a_mistake_on_both_command_lines(tiny_llama, tmp_path):
    with two_nodes(tmp_path, tiny_llama, second_flags=["--page-size", 4]) as nodes:
        for node in nodes:
            assert node.status(60) == 2
            assert "page_size is unset on node 0 and 4 on node 1" in node.log
