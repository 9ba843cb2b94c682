"""Replicas and DP attention on several nodes, which are threads here and meet on loopback."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from graftwork import Engine
from graftwork.api import ConfigurationError, EngineError, OverloadedError
from graftwork.replicas import post
from graftwork.transport.messages import FromLoop, Timing, Timings
from tests.support.adapters import Tuned
from tests.support.checkpoints import write_checkpoint
from tests.support.disaggregation import DECODE, PREFILL, Pair
from tests.support.engines import ENDLESS, GREEDY, PROMPT, ROOMY, small_engine, wait_until
from tests.support.parity import branching_prompts, check_greedy
from tests.support.processes import descendants, free_port, have_ended
from tests.support.ranks import followers
from tests.support.reference import Reference
from tests.support.replicas import replica_processes
from tests.support.vision import FAMILIES, VisionReference, mixed_prompts, write_vision_model

full = pytest.mark.full


@contextmanager
def nodes(path, nnodes=2, **options):
    """Node 0's engine, and futures that the other nodes end. No process may outlast them."""
    options |= {"model_path": path, "device": "cpu", "dtype": "float32", "nnodes": nnodes}
    options = {"max_total_tokens": 4096, "dist_init_addr": f"127.0.0.1:{free_port()}"} | options
    before = descendants()
    with ThreadPoolExecutor(nnodes) as pool:
        others = [pool.submit(Engine, node_rank=rank, **options) for rank in range(1, nnodes)]
        with Engine(**options) as engine:
            processes = descendants() - before
            yield engine, others
    wait_until(lambda: have_ended(processes))


def assert_each_matches(engine, reference, ranks, **keywords):
    for rank in ranks:
        result = engine.generate(
            None, GREEDY, PROMPT, return_logprob=True, routed_dp_rank=rank, **keywords
        )
        assert result["meta_info"]["dp_rank"] == rank
        reference.assert_matches(PROMPT, result)


def endless(engine, rank):
    stream = engine.generate(None, ENDLESS, PROMPT, stream=True, routed_dp_rank=rank)
    next(stream)
    return stream


def states(engine, key):
    return [state[key] for state in engine.get_server_info()["internal_states"]]


def test_dp_attention_matches_transformers_and_ends_with_a_remote_replica(variant):
    path, before = variant("qwen3_moe"), descendants()
    layout = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True, "ep_size": 2}
    with nodes(path, **layout | ROOMY, skip_tokenizer_init=True) as (engine, [second]):
        metas = check_greedy(engine, Reference(path), branching_prompts(), 4)
        assert {meta["dp_rank"] for meta in metas} == {0, 1}
        assert all(states(engine, "num_cached_pages"))
        assert engine.flush_cache().success
        assert states(engine, "num_cached_pages") == [0, 0]

        doomed = endless(engine, 0)
        replica_processes(besides=before)[1].kill()
        for outcome in (lambda: list(doomed), second.result):
            with pytest.raises(EngineError, match=r"Replica \d, the last, has stopped"):
                outcome()


@full
def test_calls_reach_a_remote_replica_whose_end_leaves_the_other_serving(tiny_llama, tmp_path):
    reference, before = Reference(tiny_llama), descendants()
    lora = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]}
    with nodes(tiny_llama, dp_size=2, **lora | ROOMY) as (engine, [second]):
        metas = check_greedy(engine, reference, branching_prompts(), 6, logprob_start_len=0)
        assert {meta["dp_rank"] for meta in metas} == {0, 1}
        digits = engine.generate("a", {"regex": "[0-9]{3}"}, routed_dp_rank=1)
        assert re.fullmatch("[0-9]{3}", digits["text"])

        running = endless(engine, 1)
        assert not engine.flush_cache().success
        engine.pause_generation()
        assert list(running)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
        assert states(engine, "stopped_by") == [["pause"], ["pause"]]
        engine.continue_generation()

        tuned = Tuned(reference, tmp_path / "adapter", r=4, target_modules=["q_proj", "v_proj"])
        assert engine.load_lora_adapter("tuned", tuned.path).success
        assert_each_matches(engine, tuned, (0, 1), lora_path="tuned")
        assert engine.unload_lora_adapter("tuned").success
        other = write_checkpoint(tmp_path / "other", seed=1)
        assert engine.update_weights_from_disk(other)[0]
        assert_each_matches(engine, Reference(other), (0, 1))

        doomed, spared = endless(engine, 1), endless(engine, 0)
        replica_processes(besides=before)[1].kill()
        with pytest.raises(EngineError, match=r"Replica 1 has stopped. Node 1: .*signal 9"):
            list(doomed)
        next(spared)
        spared.close()
        assert list(engine.lost_replicas) == [1]
        assert engine.update_weights_from_disk(tiny_llama)[0]
        assert_each_matches(engine, reference, [0])
        with pytest.raises(OverloadedError, match="Replica 1 has stopped"):
            endless(engine, 1)
        assert not second.done()
    assert not second.result().is_alive


@full
def test_a_remote_replica_outlives_that_of_node_0(tiny_llama):
    before = descendants()
    with nodes(tiny_llama, dp_size=2) as (engine, [second]):
        replica_processes(besides=before)[0].kill()
        wait_until(lambda: engine.lost_replicas)
        assert_each_matches(engine, Reference(tiny_llama), [1])
    assert not second.result().is_alive


@full
def test_a_replica_on_two_nodes_ends_on_both(tiny_llama):
    """Of three, the middle one has its leader on node 0 and its other rank on node 1."""
    reference, before = Reference(tiny_llama), descendants()
    with nodes(tiny_llama, tp_size=2, dp_size=3, **ROOMY) as (engine, _):
        assert_each_matches(engine, reference, range(3))
        processes = descendants() - before
        middle = [one for one in processes if one.cmdline()[4].endswith("/1")]
        assert len(middle) == 3  # With what looks after the rank on node 1.
        doomed = endless(engine, 1)
        followers(middle)[0].kill()
        with pytest.raises(EngineError, match="Replica 1 has stopped"):
            list(doomed)
        wait_until(lambda: have_ended(middle))
        assert_each_matches(engine, reference, (0, 2))


@full
def test_a_node_whose_relay_dies_leaves_and_takes_only_its_replicas(tiny_llama):
    before = descendants()
    with nodes(tiny_llama, nnodes=3, dp_size=3) as (engine, [second, third]):
        replica_processes(besides=before)[1].parent().kill()
        with pytest.raises(EngineError, match=r"Node 1: .*signal 9"):
            second.result()
        assert "Node 1 has gone" in wait_until(lambda: engine.lost_replicas.get(1))
        assert_each_matches(engine, Reference(tiny_llama), (0, 2))
    assert not third.result().is_alive


@full
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", {"tp_size": 4, "attn_dp_size": 4, "moe_a2a_backend": "all_to_all"}),
        ("qwen3_moe", {"tp_size": 4, "attn_dp_size": 2, "nnodes": 4}),
        ("qwen3_moe", {"tp_size": 2, "attn_dp_size": 2, "dp_size": 2}),
        ("qwen3_moe", {"pp_size": 2, "dp_size": 2, "nnodes": 4}),
        ("qwen3_moe", {"tp_size": 2, "attn_dp_size": 2, "pp_size": 2}),
    ],
    ids=["two a node", "two nodes each", "a group a node", "stages", "stages and DP attention"],
)
def test_layouts_match_transformers(variant, family, layout):
    with nodes(path := variant(family), **layout) as (engine, others):
        metas = check_greedy(engine, Reference(path), branching_prompts(), 6)
        assert {meta["dp_rank"] for meta in metas} == set(states(engine, "dp_rank"))
    assert not any(other.result().is_alive for other in others)


@full
def test_a_decode_server_spans_nodes(tiny_llama):
    with (
        small_engine(tiny_llama, dtype="float32", **PREFILL) as prefill,
        nodes(tiny_llama, dp_size=2, **DECODE) as (decode, _),
        ThreadPoolExecutor() as threads,
    ):
        pair = Pair(prefill, decode, threads)
        metas = check_greedy(pair, Reference(tiny_llama), branching_prompts(), 4)
        assert {meta["dp_rank"] for meta in metas} == {0, 1}
        assert all(states(decode, "num_transferred_pages"))


@full
def test_images_reach_a_remote_replica(tmp_path):
    path = write_vision_model(tmp_path, next(iter(FAMILIES)))
    with nodes(path, dp_size=2) as (engine, _):
        metas = VisionReference(path).check(engine, mixed_prompts())
    assert {meta["dp_rank"] for meta in metas} == {0, 1}


@full
def test_a_remote_replica_ends_in_good_order(tiny_llama):
    before = descendants()
    with nodes(tiny_llama, dp_size=2, **ROOMY) as (engine, [second]):
        running, remote = endless(engine, 1), replica_processes(besides=before)[1]
        remote.suspend()
        with ThreadPoolExecutor(1) as pool:
            shutdown = pool.submit(engine.shutdown)
            time.sleep(1)
            assert remote.status() == psutil.STATUS_STOPPED  # It is given time, and not killed.
            remote.resume()
            shutdown.result()
        running.close()
    assert not second.result().is_alive


@full
def test_a_replica_that_cannot_start_ends_all_nodes(tiny_llama):
    complaint = r"^Replica \d can't start. Node \d: .*context_length"
    with (
        pytest.raises(ConfigurationError, match=complaint),
        nodes(tiny_llama, dp_size=2, context_length=10**9),
    ):
        pass


def test_timings_are_put_on_node_0s_clock(monkeypatch):
    """Node 1 has been up a day longer, and the second letter is slow."""
    letters, clock = [], SimpleNamespace()
    monkeypatch.setattr(post, "time", SimpleNamespace(monotonic=lambda: clock.now))
    link = SimpleNamespace(
        send=lambda _, data: letters.append((1, data)),
        receive=lambda _: letters.pop() if letters else None,
    )
    sender, receiver = post.Post(link, FromLoop), post.Post(link, FromLoop)
    for sent_at, delay in ((10, 0.001), (20, 3)):
        clock.now = 86400 + sent_at
        sender.send(0, 1, Timings([Timing("id", "prefill", clock.now - 2, clock.now - 1)]))
        clock.now = sent_at + delay
        [(_, _, message)] = receiver.receive()
        [timing] = message.timings
        assert (timing.start, timing.end) == pytest.approx((sent_at - 2, sent_at - 1), abs=0.01)
