"""`Engine` on several nodes, which are threads of this process and meet on loopback."""

import os
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import importlib_metadata
import pytest
import torch

from graftwork import Engine
from graftwork.api import ConfigurationError, EngineError
from graftwork.cli import main
from graftwork.frontend.nodes import facts
from graftwork.frontend.nodes.meeting import Meeting
from graftwork.ranks.member import Member
from graftwork.registry import Setup
from graftwork.registry.nodes import local_devices
from tests.support.checkpoints import edit_config, write_checkpoint
from tests.support.engines import ENDLESS, PROMPT, ROOMY, wait_until
from tests.support.parity import branching_prompts, check_greedy
from tests.support.processes import descendants, free_port, have_ended
from tests.support.ranks import followers
from tests.support.reference import Reference

TWO = {"tp_size": 2, "nnodes": 2, "dist_init_addr": "127.0.0.1:1"}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
TORCHRUN |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.fixture
def start(tiny_llama):
    """Gives a future of a node's engine."""
    shared = {"model_path": tiny_llama, "device": "cpu", "max_total_tokens": 4096, **TWO}
    shared["dist_init_addr"] = f"127.0.0.1:{free_port()}"

    def start(rank, build=Engine, **options):
        return pool.submit(build, **shared | {"node_rank": rank} | options)

    before = descendants()
    with ThreadPoolExecutor(3) as pool:
        yield start
    wait_until(lambda: have_ended(descendants() - before))


def meet(**options):
    meeting = Meeting(Setup(options))
    meeting.end(None)
    return meeting


def test_two_nodes_match_transformers_and_end_together(start, tiny_llama):
    second = start(1)
    with start(0).result() as engine:
        check_greedy(engine, Reference(tiny_llama), branching_prompts()[:2], 8)
        success, message = engine.update_weights_from_tensor({"model.norm.weight": torch.ones(1)})
        assert not success
        assert "don't reach the other nodes" in message
        assert not second.done()
    with second.result(60) as ended:
        assert not ended.is_alive
        for call in (lambda: ended.generate("Hello"), ended.get_server_info, ended.flush_cache):
            with pytest.raises(EngineError, match="Only node 0 serves"):
                call()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dist_init_addr": None}, "nnodes=2 needs dist_init_addr"),
        ({"node_rank": 2}, "node_rank=2 needs nnodes of 3"),
        ({"tp_size": 3}, "is 3, which 2 nodes can't share evenly"),
        ({"tp_size": 1, "node_rank": 1}, "is 1, which 2 nodes can't share evenly"),
        ({"tp_size": 1, "dp_size": 3}, r"pp_size \* dp_size is 3, which 2 nodes can't share"),
        ({"attn_dp_size": 2, "disaggregation_mode": "prefill"}, "can't lie on 2 nodes"),
        ({"in_process": True, "node_rank": 1}, "each rank needs a process"),
        ({"rank_launcher": "local"}, "rank_launcher=local and dist_init_addr disagree"),
        ({"dist_init_addr": "127.0.0.1"}, "Give HOST:PORT"),
        ({"dist_init_addr": "::1:5000"}, r"\[ADDRESS\]:PORT"),
        ({"dist_init_addr": "127.0.0.1:0"}, "port from 1"),
        ({"nnodes": 1, "dist_init_addr": None, "rank_launcher": "torchrun"}, "variable RANK"),
        ({"disable_plugins": ["distributed-nodes"]}, "package graftwork-distributed-nodes"),
    ],
)
def test_mistakes_are_refused_without_waiting(tiny_llama, options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Engine(model_path=tiny_llama, device="cpu", **TWO | options)


@pytest.mark.parametrize(
    ("address", "complaint"),
    [("192.0.2.1:5000", "Set GRAFTWORK_CLUSTER_SECRET"), ("0.0.0.0:5000", "every interface")],
)
def test_a_dry_run_refuses_unsafe_addresses(tiny_llama, monkeypatch, capsys, address, complaint):
    monkeypatch.setenv("GRAFTWORK_CLUSTER_SECRET", " ")
    flags = f"--device cpu --port 0 --tp 2 --nnodes 2 --nccl-init-addr {address} --dry-run"
    assert main(["serve", "--model", str(tiny_llama), *flags.split()]) == 2
    assert complaint in capsys.readouterr().err


def test_a_busy_port_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        with pytest.raises(ConfigurationError, match=f"Node 0 can't listen on {address}"):
            start(0, dist_init_addr=address).result()


@pytest.mark.parametrize(
    ("rank", "complaint"), [(0, "Node 1 of 2 did not come"), (1, "could not join node 0")]
)
def test_a_node_that_never_comes_is_a_timeout(start, rank, complaint):
    with pytest.raises(EngineError, match=rf"{complaint}.*dist_timeout \(0.1 s\)"):
        start(rank, dist_timeout=0.1).result()


def assert_both_refuse(start, complaint, **options):
    for node in (start(0), start(1, **options)):
        with pytest.raises(ConfigurationError, match=complaint):
            node.result()


def test_other_options_are_refused_by_name(start):
    complaint = 'max_total_tokens is 4096 on node 0 and 64 on node 1\n  dtype is unset .* "half"'
    assert_both_refuse(start, complaint, max_total_tokens=64, dtype="half")


def test_another_layout_is_refused_by_name(start):
    complaint = "dp_size is unset on node 0 and 2 on node 1\n  enable_dp_attention is unset"
    assert_both_refuse(start, complaint, dp_size=2, enable_dp_attention=True)


def test_another_config_is_refused_by_key(start, tiny_llama, tmp_path):
    edit_config(copy := shutil.copytree(tiny_llama, tmp_path / "copy"), rms_norm_eps=0.5)
    assert_both_refuse(start, "checkpoint's rms_norm_eps is .* and 0.5 on node 1", model_path=copy)


def test_other_weights_are_refused_by_file(start, tmp_path):
    other = write_checkpoint(tmp_path, seed=1)
    assert_both_refuse(start, r"differ:\n  the file model.safetensors is ", model_path=other)


def test_a_checkpoint_that_one_node_lacks_is_reported_on_both(start, tmp_path):
    assert_both_refuse(start, "config.json is missing", model_path=tmp_path)


def test_another_version_is_named(monkeypatch):
    ours = facts.of_program(setup := Setup({"device": "cpu"}))
    monkeypatch.setattr(importlib_metadata, "version", lambda name: "99+cu130")
    found = facts.differences(ours, {1: facts.of_program(setup)})
    assert [line.split()[3] for line in found] == ["graftwork-core", "torch"]
    assert all(line.endswith("and 99 on node 1") for line in found)


def test_what_belongs_to_a_machine_may_differ(start, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.delenv("GRAFTWORK_CLUSTER_SECRET")  # Loopback needs none.
    own = {"model_path": shutil.copytree(tiny_llama, tmp_path / "copy"), "base_gpu_id": 4}
    own |= {"log_level": "debug", "attention_backend": "auto", "random_seed": 2}
    serving = {"tool_call_parser": "auto", "enable_metrics": True, "random_seed": 1}
    meetings = [start(0, meet, **serving), start(1, meet, **own)]
    assert [meeting.result().random_seed for meeting in meetings] == [1, 1]
    assert not any(meeting.result().directory.exists() for meeting in meetings)


def test_only_ranks_that_span_nodes_have_a_key_and_it_is_new_for_each_engine(start):
    both = threading.Barrier(2)

    def find_keys(**options):
        meeting = Meeting(setup := Setup(options))
        try:
            member = Member(setup, meeting.directory / "own", options["node_rank"], rank=0)
            both.wait(60)
            return member.rendezvous.key, member.among(2).key
        finally:
            meeting.end(None)

    def of_an_engine():
        nodes = [start(rank, find_keys, attn_dp_size=2) for rank in range(2)]
        [(of_replica, of_partners)] = {node.result() for node in nodes}
        assert (of_replica, len(of_partners)) == (b"", 32)
        return of_partners

    assert of_an_engine() != of_an_engine()


def test_each_machine_numbers_its_own_devices(monkeypatch):
    flags = Setup(TWO | {"tp_size": 4, "node_rank": 1, "base_gpu_id": 1, "gpu_id_step": 2})
    assert [local_devices(flags, 0, rank) for rank in (2, 3)] == [(1, (1, 3)), (3, (1, 3))]
    replicas = Setup(TWO | {"tp_size": 4, "attn_dp_size": 4, "node_rank": 1})
    assert [local_devices(replicas, dp_rank, 0) for dp_rank in (2, 3)] == [(0, (0, 1)), (1, (0, 1))]
    monkeypatch.setattr(os, "environ", os.environ | TORCHRUN)
    one_each, two_each = (Setup({"rank_launcher": "torchrun", "tp_size": n}) for n in (8, 16))
    assert local_devices(one_each, 0, 5) == (1, (0, 1, 2, 3))
    assert local_devices(two_each, 0, 11) == (3, tuple(range(8)))


@pytest.mark.full
@pytest.mark.parametrize(
    "layout", [{"tp_size": 1, "pp_size": 2}, {"ep_size": 2}], ids=["stages", "experts"]
)
def test_other_layouts_span_nodes(start, variant, layout):
    path = variant("qwen3_moe")
    second = start(1, model_path=path, **layout)
    with start(0, model_path=path, **layout).result() as engine:
        check_greedy(engine, Reference(path), branching_prompts(), 8)
    assert not second.result(60).is_alive


@pytest.mark.full
def test_an_engine_that_does_not_block_asks_node_0_to_stop(start, monkeypatch):
    monkeypatch.setenv("SGLANG_BLOCK_NONZERO_RANK_CHILDREN", "0")
    first, second = [node.result() for node in (start(0), start(1))]
    with first, ThreadPoolExecutor() as pool:
        assert second.is_alive
        assert not first.is_asked_to_stop
        pool.submit(second.shutdown)
        wait_until(lambda: first.is_asked_to_stop, 5)
        assert first.generate(None, {"max_new_tokens": 1}, PROMPT)["output_ids"]
        first.shutdown()
    assert not second.is_alive


@pytest.mark.full
def test_a_third_node_learns_what_became_of_the_second(start):
    before = descendants()
    nodes = [start(rank, nnodes=3, tp_size=3, **ROOMY) for rank in range(3)]
    with nodes[0].result() as engine:
        doomed = engine.generate(None, ENDLESS, PROMPT, stream=True)
        next(doomed)
        min(followers(descendants() - before), key=lambda one: one.cmdline()[-1]).kill()
        started = time.monotonic()
        for outcome in (lambda: list(doomed), nodes[1].result, nodes[2].result):
            with pytest.raises(EngineError, match="Node 1: Rank 1 was killed by signal 9"):
                outcome()
        assert time.monotonic() - started < 5


@pytest.mark.full
def test_a_refusal_while_loading_reaches_both_nodes(start, variant):
    for node in [start(rank, model_path=variant("llama"), ep_size=2) for rank in range(2)]:
        with pytest.raises(ConfigurationError, match="has no experts"):
            node.result()


@pytest.mark.full
def test_an_address_with_one_node_is_not_listened_on(start, capfd):
    with start(0, nnodes=1, log_level="warning").result() as engine:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(engine.get_server_info()["dist_init_addr"].split(":"))
        assert engine.generate(None, {"max_new_tokens": 1}, PROMPT)["output_ids"]
    assert "dist_init_addr has no effect with nnodes=1" in capfd.readouterr().err
