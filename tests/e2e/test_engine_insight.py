"""Scores, hidden states and profiles."""

import asyncio
import gzip
import json
from dataclasses import dataclass

import pytest
import torch

from graftwork.api import Observer, Provider, RequestError, option
from tests.support.checkpoints import BOS_ID, VOCAB_SIZE
from tests.support.engines import (
    GREEDY,
    PLATFORMS,
    PROMPT,
    assert_at_rest,
    plain_request,
    platform_keywords,
    small_engine,
    state,
)
from tests.support.pacing import pause_after
from tests.support.site import offering

LONG_PROMPT = list(range(10, 50))
LABELS = [3, 200, 7]
OPTIONS = {
    "enable_return_hidden_states": True,
    "enable_profiler": True,
    "chunked_prefill_size": 20,
    "max_running_requests": 4,
    "preferred_sampling_params": {"temperature": 0.5, "logit_bias": {"3": 0.01}},
}


@pytest.fixture(scope="module", params=PLATFORMS)
def engine(request, tiny_llama):
    with small_engine(tiny_llama, **OPTIONS, **platform_keywords(request.param)) as engine:
        yield engine
        assert_at_rest(engine)


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), expected, rtol=1e-3, atol=1e-4)


def test_scores_are_the_references_probabilities(engine, reference):
    def expected(*prompts):
        return torch.stack([reference.logits(p)[-1].softmax(-1)[LABELS] for p in prompts])

    scores = engine.score("ab", ["c", "de", ""], LABELS)
    assert_close(scores, expected(*([BOS_ID, *text] for text in (b"abc", b"abde", b"ab"))))
    assert (scores.scores, scores.prompt_tokens) == (scores, 12)
    scores = asyncio.run(engine.async_score([1, 2], [[3], [4, 5]], LABELS, True, item_first=True))
    chances = expected([3, 1, 2], [4, 5, 1, 2])
    assert_close(scores, chances / chances.sum(1, keepdim=True))


def test_invalid_scores(engine):
    for arguments, message in [
        (("a", ["b"]), "label_token_ids"),
        (("a", ["b"], []), "label_token_ids"),
        (("a", ["b"], [-1]), "label_token_ids must hold"),
        (("a", ["b"], [VOCAB_SIZE]), "label_token_ids must hold"),
        (("a", [], LABELS), "items is empty"),
        (("a", [[1]], LABELS), "all be text"),
        (([1], [2], LABELS), "all be text"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.score(*arguments)


def assert_hidden_states(reference, prompt, output_ids, states):
    with torch.no_grad():
        expected = reference.model.model(torch.tensor([prompt + output_ids[:-1]])).last_hidden_state
    assert len(states) == max(1, len(output_ids))
    assert_close(states[0] + states[1:], expected[0])


def test_hidden_states_despite_chunks_the_cache_and_a_retraction(engine, reference):
    engine.generate(None, GREEDY, LONG_PROMPT)
    prompts = [LONG_PROMPT, PROMPT, PROMPT[:1]]
    engine.pause_generation()
    stream = engine.generate(
        None, GREEDY, prompts, return_hidden_states=[True, False, True], stream=True
    )
    for _ in range(3):
        pause_after(engine, 2, "retract")
    engine.continue_generation()
    results = {chunk["index"]: chunk for chunk in stream}
    assert results[0]["meta_info"]["num_retractions"]
    assert "hidden_states" not in results.pop(1)["meta_info"]
    for i, result in results.items():
        states = result["meta_info"]["hidden_states"]
        assert_hidden_states(reference, prompts[i], result["output_ids"], states)


def test_hidden_states_of_a_prompt_alone_and_in_increments(engine, reference):
    result = engine.generate(None, {"max_new_tokens": 0}, PROMPT, return_hidden_states=True)
    assert_hidden_states(reference, PROMPT, [], result["meta_info"]["hidden_states"])
    how = {"return_hidden_states": True, "stream": True, "incremental": True}
    params = GREEDY | {"logit_bias": {ord("a"): 100}, "stop": "aaa", "stream_interval": 5}
    chunks = list(engine.generate(None, params, PROMPT, **how))
    states = [state for chunk in chunks for state in chunk["meta_info"]["hidden_states"]]
    assert_hidden_states(reference, PROMPT, list(b"aaa"), states)


def test_stage_times_count_each_step(engine):
    engine.get_stage_times(reset=True)
    plain_request(engine)
    times = engine.get_stage_times()
    counts = {name: stage["count"] for name, stage in times.items() if name != "schedule"}
    assert counts == {"prefill": 1, "decode": 7, "sample": 8, "wait": 8, "commit": 8}
    assert all(0 < stage["max_seconds"] <= stage["total_seconds"] for stage in times.values())


def steps_traced(directory):
    """By the end of each file's name. Every step ends by storing its tokens."""
    steps = {}
    for path in directory.iterdir():
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        count = sum(event.get("name") == "aten::index_put_" for event in events)
        steps[path.name.lstrip("0123456789.")] = count
    return steps


def test_profiles(tiny_llama, tmp_path, monkeypatch):
    with small_engine(tiny_llama, skip_tokenizer_init=True) as engine:
        expected = plain_request(engine)
        monkeypatch.setenv("SGLANG_TORCH_PROFILER_DIR", str(tmp_path / "default"))
        for name, keywords, steps in [
            ("default", {"activities": ["CPU", "MEM"]}, {"trace.json.gz": 8}),
            ("bounded", {"num_steps": 3, "record_shapes": True}, {"trace.json.gz": 3}),
            ("late", {"start_step": 3 * 8 + 6, "with_stack": True}, {"trace.json.gz": 2}),
            (
                "stages",
                {"profile_by_stage": True, "num_steps": 2},
                {"-prefill.trace.json.gz": 1, "-decode.trace.json.gz": 2},
            ),
        ]:
            output_dir = None if name == "default" else tmp_path / name
            engine.start_profile(output_dir=output_dir, **keywords)
            with pytest.raises(RequestError, match="stop_profile first"):
                engine.start_profile()
            assert plain_request(engine) == expected
            engine.stop_profile()
            assert steps_traced(tmp_path / name) == steps
        (tmp_path / "file").touch()
        for call, message in [
            (engine.stop_profile, "start_profile first"),
            (lambda: engine.start_profile(output_dir=tmp_path / "file"), "output_dir must be"),
            (lambda: engine.start_profile(activities=["GPU"]), "nothing to record"),
            (lambda: engine.start_profile(activities=["RPD"]), "activities"),
            (lambda: engine.start_profile(num_steps=0), "num_steps"),
            (engine.get_stage_times, "enable_profiler"),
            (
                lambda: engine.generate(input_ids=PROMPT, return_hidden_states=True),
                "enable_return_hidden_states",
            ),
        ]:
            with pytest.raises(RequestError, match=message):
                call()
        engine.start_profile(output_dir=tmp_path / "unstopped")
        plain_request(engine)
        assert state(engine)["num_steps"] == 6 * 8
    assert steps_traced(tmp_path / "unstopped") == {"trace.json.gz": 8}


def test_a_plugins_secrets_are_hidden_and_nothing_else(tiny_llama):
    @dataclass(frozen=True)
    class Options:
        tenant_keys: tuple[str, ...] = option((), "")
        unset_key: str | None = option(None, "")
        add_bos_token: bool = option(True, "")
        seconds_to_first_token: tuple[float, ...] = option((0.5,), "")

    plugin = offering("observer", Provider("mine", Observer, options=Options))
    with small_engine(tiny_llama, plugins=[plugin], tenant_keys=["sesame"]) as engine:
        info = engine.get_server_info()
    assert [info[name] for name in vars(Options())] == ["<hidden>", None, True, [0.5]]
    assert info["profiler_backend"] == "torch"


def test_without_a_profiler_its_package_is_named(tiny_llama):
    package = "graftwork-telemetry-profiler"
    with (
        small_engine(tiny_llama, disable_plugins=[package]) as engine,
        pytest.raises(RequestError, match=f"profiler: {package}"),
    ):
        engine.start_profile()
