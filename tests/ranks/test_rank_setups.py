"""Layouts that need engines of their own, and those that are refused."""

import pytest

from graftwork import Engine
from graftwork.api import ConfigurationError, EngineError
from tests.support.adapters import Tuned, altered
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import ENDLESS, GREEDY, PROMPT, ROOMY, small_engine, state, wait_until
from tests.support.packers import write_quantized
from tests.support.parity import branching_prompts, check_greedy
from tests.support.processes import descendants, have_ended
from tests.support.quantized import MODELS, assert_serves_packed
from tests.support.ranks import followers, open_ranks, with_last_row
from tests.support.reference import Reference
from tests.support.small_budget import BUDGET
from tests.support.speculation import PINNED
from tests.support.tiers import (
    ask,
    close_to,
    evict_all,
    flush,
    prompt,
    settle,
    stored_in,
    tiered_engine,
)


def quantized(folder, name, model):
    plain = write_checkpoint(folder / "plain", model, False, **MODELS[model])
    (folder / "packed").mkdir()
    return write_quantized(plain, folder / "packed", name)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "model"),
    [("awq", "qwen3_moe"), ("mxfp4", "gpt_oss"), ("fp8-rows", "llama"), ("fp8-blocks", "qwen2")],
)
def test_a_quantized_checkpoint(tmp_path, name, model):
    packed, unpacked = quantized(tmp_path, name, model)
    with open_ranks(packed) as engine:
        assert_serves_packed(engine, unpacked)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"in_process": True}, "each rank needs a process"),
        ({"enable_deterministic_inference": True, "ep_size": 2}, "isn't deterministic"),
        ({"rank_launcher": "absent"}, "no rank launcher named 'absent'"),
    ],
)
def test_conflicts_are_refused(tiny_llama, options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Engine(model_path=str(tiny_llama), device="cpu", tp_size=2, **options)


@pytest.mark.full
def test_drafts_from_the_prompt(tiny_llama):
    with open_ranks(tiny_llama, speculative_algorithm="NGRAM", **PINNED) as engine:
        check_greedy(engine, Reference(tiny_llama), [PROMPT * 6, *branching_prompts()[:2]], 24)


@pytest.mark.full
def test_killing_the_leader_leaves_no_rank(tiny_llama):
    before = descendants()
    with small_engine(tiny_llama, in_process=False, tp_size=2) as engine:
        [follower] = followers(descendants() - before)
        follower.parent().kill()
        wait_until(lambda: have_ended([follower]) and not engine.is_alive)


@pytest.mark.full
def test_a_replica_that_loses_a_rank_leaves_the_other_serving(tiny_llama):
    before, reference = descendants(), Reference(tiny_llama)
    layout = {"in_process": False, "tp_size": 2, "dp_size": 2, "dtype": "float32"}
    with small_engine(tiny_llama, **layout | ROOMY) as engine:
        processes = descendants() - before
        results = engine.generate(None, GREEDY, [PROMPT] * 2, return_logprob=True)
        assert [result["meta_info"]["dp_rank"] for result in results] == [0, 1]
        _, message = engine.init_weights_update_group("127.0.0.1", 1, 1, 4, backend="gloo")
        assert "world_size must be at least 5" in message
        doomed = engine.generate(None, ENDLESS, PROMPT, stream=True, routed_dp_rank=0)
        next(doomed)
        victim = min(followers(processes), key=lambda one: one.cmdline()[-2])
        leader = victim.parent()
        victim.kill()
        with pytest.raises(EngineError, match=r"Replica 0 has stopped.*Rank 1 was killed"):
            list(doomed)
        wait_until(lambda: have_ended([leader]))
        results.append(engine.generate(None, GREEDY, PROMPT, return_logprob=True))
    for result in results:
        reference.assert_matches(PROMPT, result)
    wait_until(lambda: have_ended(processes))


@pytest.mark.full
def test_embeddings_equal_those_of_one_rank(tiny_llama):
    vectors = []
    for layout in ({}, *({size: 2, "in_process": False} for size in ("tp_size", "pp_size"))):
        with small_engine(tiny_llama, is_embedding=True, dtype="float32", **layout) as engine:
            vectors.append(engine.encode("Two ranks")["embedding"])
    assert vectors[1:] == [pytest.approx(vectors[0], abs=1e-4)] * 2


@pytest.mark.full
def test_steps_overlap_in_a_pool_that_fits_the_fullest_rank(tmp_path):
    """The leader holds one of the three, and so has room for twice the pages."""
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 48}
    path = write_checkpoint(tmp_path, "llama", False, **heads)
    options = {"plugins": ["tests.support.small_budget"], "device": "small_budget"}
    with open_ranks(path, max_total_tokens=None, **options) as engine:
        assert not engine.get_server_info()["disable_overlap_schedule"]
        check_greedy(engine, Reference(path), branching_prompts(), 24)
        token_bytes = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, their width, float32
        assert state(engine)["memory_usage"]["token_capacity"] == BUDGET // token_bytes


@pytest.mark.full
def test_a_refusal_on_another_rank_is_reported(tiny_llama, tmp_path):
    tuned = Tuned(Reference(tiny_llama), tmp_path / "tuned", r=4, target_modules=["up_proj"])
    path = altered(tuned.path, tmp_path / "broken", with_last_row(float("inf")))
    refusal = pytest.raises(ConfigurationError, match=r"lora_paths.*not finite")
    with refusal, open_ranks(tiny_llama, lora_paths={"broken": str(path)}):
        pass


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "model", "layout"),
    [
        ("awq", "qwen3_moe", {"ep_size": 2}),
        ("mxfp4", "gpt_oss", {"ep_size": 2}),
        ("fp8-blocks", "qwen2", {"tp_size": 1, "pp_size": 2}),
        ("gptq-reordered", "qwen2", {"tp_size": 3}),
        ("gptq-symmetric", "qwen3_moe", {"tp_size": 3}),
        ("fp8-exponents", "deepseek_v3", {"tp_size": 2}),
    ],
)
def test_a_quantized_checkpoint_in_other_layouts(tmp_path, name, model, layout):
    packed, unpacked = quantized(tmp_path, name, model)
    with open_ranks(packed, **layout) as engine:
        assert_serves_packed(engine, unpacked)


@pytest.mark.full
@pytest.mark.parametrize(("name", "tp_size"), [("compressed-reordered", 3), ("fp8-rows", 4)])
def test_parts_too_narrow_to_stay_packed(tiny_llama, tmp_path, name, tp_size):
    packed, unpacked = write_quantized(tiny_llama, tmp_path, name)
    with open_ranks(packed, tp_size) as engine:
        check_greedy(engine, Reference(unpacked), branching_prompts()[:2], 3)


@pytest.mark.full
def test_a_prefix_returns_to_every_rank_from_the_host_and_from_storage(tiny_llama, tmp_path):
    options = {"tp_size": 2, "in_process": False} | stored_in("file", path=str(tmp_path))
    with tiered_engine(tiny_llama, **options) as engine:
        expected, _ = ask(engine, prompt(0))
        settle(engine)
        files = sorted(tmp_path.glob("*/*.kv"))
        evict_all(engine)
        assert ask(engine, prompt(0)) == (close_to(expected), (0, 48, 0))
        flush(engine)
        assert ask(engine, prompt(0)) == (close_to(expected), (0, 0, 48))
        flush(engine)
        for file in files[:3]:  # Each is one rank's part of a page, so at most two are the 13th.
            file.write_bytes(b"damaged")
        logprobs, found = ask(engine, prompt(0))
    assert logprobs == close_to(expected)
    assert found[2] < 48
