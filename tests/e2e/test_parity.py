"""Greedy tokens and logprobs match transformers, however the engine arranges the work."""

import functools
import math
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from graftwork.api import Capability, EngineError, Provider, hookimpl
from graftwork_schedulers_basic._policies import FirstComeFirstServed
from tests.support.engines import PLATFORMS
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference
from tests.support.variants import FAMILIES, MAIN, WINDOW, rope

WRONG_BASE = rope("default", rope_theta=20_000.0)
SYSTEM = (
    "You are a careful assistant. Answer in one short sentence, and say so when you are unsure."
)
QUESTIONS = ["What is the capital of France?", "Name three primes.", "Why is the sky blue? 하늘"]


@dataclass
class Subject:
    path: str
    reference: Reference
    prompts: list[list[int]]
    new_tokens: int

    def open(self, platform, **options):
        # The deferring platform keeps every tensor of a recording, so long contexts are costly.
        return open_engine(self.path, platform, context_length=384, **options)

    def check(self, engine, prompts=None, **keywords):
        prompts = prompts or self.prompts
        return check_greedy(engine, self.reference, prompts, self.new_tokens, **keywords)


def chat_prompts(path):
    tokenizer = AutoTokenizer.from_pretrained(path)
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        for question in QUESTIONS
    ]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return tokenizer([*texts, "Once upon a time"]).input_ids


@pytest.fixture(scope="module")
def subjects(variant, smollm):
    @functools.cache
    def subject(name):
        if name == "smollm":
            return Subject(smollm, Reference(smollm), chat_prompts(smollm), new_tokens=8)
        return Subject(variant(name), Reference(variant(name)), branching_prompts(), WINDOW + 6)

    return subject


@pytest.fixture
def subject(subjects, model):
    return subjects(model)


def on_every_model(quick):
    """Run on each model and platform. Those not in `quick` are left to the full suite."""
    cases = [
        pytest.param(model, platform, marks=[] if (model, platform) in quick else pytest.mark.full)
        for model in [*MAIN, *FAMILIES, "smollm"]
        for platform in PLATFORMS
    ]
    return pytest.mark.parametrize(("model", "platform"), cases)


TINY = {(model, "cpu") for model in MAIN}
# Qwen2's layers are one with a window and one without, so it takes every path of the runner.
ARCHITECTURES = {case for case in TINY if "-" not in case[0]} | {("qwen2", "deferred")}
DEFERRED = {(model, "deferred") for model, _ in ARCHITECTURES}
# Between them: softcap, sinks, a latent pool, and experts both recorded and not.
FEATURES = {("gemma2", "cpu"), ("gpt_oss", "cpu"), ("deepseek_v3", "deferred")}
ONLY_WINDOWS = ("mistral", "phi3", "mixtral")


def cached_tokens(metas):
    return [meta["cached_tokens"] for meta in metas]


@on_every_model(quick=TINY | DEFERRED | FEATURES | {("smollm", "cpu")})
def test_batched_cold_then_cached(subject, model, platform):
    with subject.open(platform, page_size=4) as (engine, counters):
        assert not any(cached_tokens(subject.check(engine, logprob_start_len=0)))
        # The last token is always computed, for its logits.
        whole_pages = [(len(prompt) - 1) // 4 * 4 for prompt in subject.prompts]
        assert cached_tokens(subject.check(engine)) == whole_pages
    if counters:
        assert counters.replays > subject.new_tokens
        assert counters.overlapped_replays
        assert counters.padded_steps
        assert counters.interrupts
        # Layers with a window don't share.
        assert counters.shared_spans or model in ONLY_WINDOWS


@on_every_model(quick=ARCHITECTURES)
@pytest.mark.parametrize("page_size", [1, 16])
def test_alone_cold_then_cached(subject, platform, page_size):
    prompt = subject.prompts[0]
    with subject.open(platform, page_size=page_size) as (engine, _):
        assert cached_tokens(subject.check(engine, [prompt], logprob_start_len=0)) == [0]
        for keywords, reusable in [({}, len(prompt) - 1), ({"logprob_start_len": 20}, 20)]:
            metas = subject.check(engine, [prompt], **keywords)
            assert cached_tokens(metas) == [reusable // page_size * page_size]


@on_every_model(quick=ARCHITECTURES)
@pytest.mark.parametrize(("mixed", "page_size"), [(True, 1), (True, 16), (False, 16)])
def test_chunked(subject, platform, mixed, page_size):
    options = {"chunked_prefill_size": 19, "enable_mixed_chunk": mixed, "page_size": page_size}
    with subject.open(platform, **options) as (engine, _):
        subject.check(engine, logprob_start_len=0)
        state = engine.get_server_info()["internal_states"][0]
        assert state["num_steps"] > sum(map(len, subject.prompts)) / 19
        assert engine.flush_cache().success
        # Prompts that arrive together compute their common prefix once.
        assert any(cached_tokens(subject.check(engine)))


@on_every_model(quick=ARCHITECTURES - {("qwen2", "deferred")})
@pytest.mark.parametrize("policy", ["fcfs", "lpm", "dfs-weight", "lof", "random"])
def test_under_each_policy(subject, platform, policy):
    options = {"schedule_policy": policy, "max_running_requests": 3, "random_seed": 0}
    with subject.open(platform, **options) as (engine, _):
        assert any(cached_tokens(subject.check(engine)))


@on_every_model(quick=ARCHITECTURES)
def test_without_a_cache(subject, platform):
    with subject.open(platform, cache_backend="none") as (engine, counters):
        assert not any(cached_tokens(subject.check(engine) + subject.check(engine)))
    assert not (counters and counters.shared_spans)


@on_every_model(quick=ARCHITECTURES)
@pytest.mark.parametrize(("cache", "page_size"), [("radix", 16), ("radix", 1), ("none", 4)])
def test_retracted(subject, platform, cache, page_size):
    # All the prompts fit at once, but their outputs don't.
    prompts = [prompt[-13:] for prompt in subject.prompts if len(prompt) >= 13][:3]
    options = {"cache_backend": cache, "page_size": page_size, "chunked_prefill_size": 16}
    pool = {"max_total_tokens": 48, "schedule_conservativeness": 0}
    with subject.open(platform, **options, **pool) as (engine, _):
        metas = subject.check(engine, prompts, logprob_start_len=0)
        assert sum(meta["num_retractions"] for meta in metas) > 0


@on_every_model(quick=ARCHITECTURES)
def test_retracted_while_sharing_pages(subject, platform):
    # The prompts fit at once only because they share, and their outputs don't fit.
    prefixes = {tuple(p[: end + 1]) for p in subject.prompts for end in range(len(p))}
    room = len(prefixes) + 2 * len(subject.prompts)
    pool = {"max_total_tokens": room, "schedule_conservativeness": 0, "page_size": 2}
    with subject.open(platform, **pool) as (engine, _):
        metas = subject.check(engine)
        assert sum(meta["num_retractions"] for meta in metas) > 0
        assert any(cached_tokens(metas))


@on_every_model(quick=ARCHITECTURES)
def test_many_long_requests_in_a_tiny_pool_give_what_a_large_one_does(subject, platform):
    prompts = [[index, *prompt] for index, prompt in enumerate(subject.prompts)][:6]
    parameters = {"temperature": 0, "max_new_tokens": 32, "ignore_eos": True}
    with subject.open(platform) as (engine, _):
        roomy = engine.generate(input_ids=prompts, sampling_params=parameters)
    pool = {"max_total_tokens": 112, "schedule_conservativeness": 0, "page_size": 16}
    with subject.open(platform, chunked_prefill_size=16, **pool) as (engine, _):
        cramped = engine.generate(input_ids=prompts, sampling_params=parameters)
    assert [r["output_ids"] for r in cramped] == [r["output_ids"] for r in roomy]
    metas = [result["meta_info"] for result in cramped]
    assert sum(meta["num_retractions"] for meta in metas) > 0
    # A request that resumes finds its own output in the cache, which must not count.
    assert cached_tokens(metas) == [0] * len(prompts)


class Latecomers(FirstComeFirstServed):
    """Hides urgent requests for the first steps, as if they arrived then."""

    num_steps = 0

    def served(self, requests, num_tokens):
        self.num_steps += 1

    def candidates(self):
        return (r for r in super().candidates() if r.urgency == 0 or self.num_steps > 4)


class LatecomersPlugin:
    @hookimpl
    def graftwork_scheduling_policies(self):
        yield Provider("latecomers", Latecomers, capabilities={Capability.PRIORITIES})


@on_every_model(quick=ARCHITECTURES)
def test_preempted(subject, platform):
    options = {"plugins": [LatecomersPlugin()], "schedule_policy": "latecomers"}
    options |= {"enable_priority_scheduling": True, "max_running_requests": 2}
    with subject.open(platform, **options) as (engine, _):
        metas = subject.check(engine, subject.prompts[:3], priority=[0, 0, 50], logprob_start_len=0)
    assert [meta["num_retractions"] for meta in metas] == [0, 1, 0]


class Flaky:
    """A plugin whose attention raises once, after `calls_left` more calls."""

    calls_left = math.inf

    @hookimpl
    def graftwork_attention_backends(self):
        yield Provider("flaky", self.build)

    def build(self, context):
        backend = context.build("torch_native")
        attend = backend.attend

        def attend_or_raise(*arguments):
            self.calls_left -= 1
            if self.calls_left == -1:
                raise MemoryError("A made-up fault.")
            attend(*arguments)

        backend.attend = attend_or_raise
        return backend


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("model", ["qwen2"])
def test_after_a_step_that_failed_halfway(subject, platform):
    flaky = Flaky()
    options = {"plugins": [flaky], "attention_backend": "flaky", "chunked_prefill_size": 24}
    with subject.open(platform, **options) as (engine, _):
        # In the first step, in a later chunk, and while decoding. Each leaves a layer unwritten.
        for calls_left in (0, 2, 10):
            assert engine.flush_cache().success
            flaky.calls_left = calls_left
            with pytest.raises(EngineError, match="A made-up fault"):
                subject.check(engine, subject.prompts[:1])
            assert cached_tokens(subject.check(engine, subject.prompts[:1])) == [0]


@pytest.mark.parametrize("model", [pytest.param("llama", marks=pytest.mark.full), "qwen2"])
class TestDeferredPlatform:
    def test_shared_prefixes_without_logprobs(self, subject):
        prefix = list(range(256))
        with subject.open("deferred") as (engine, counters):
            prompts = [prefix + prompt for prompt in subject.prompts]
            subject.check(engine, prompts, return_logprob=False, top_logprobs_num=None)
        assert counters.shared_spans

    def test_a_backend_that_cannot_be_recorded(self, subject):
        with subject.open("deferred", attention_backend="torch_native") as (engine, counters):
            subject.check(engine)
        assert counters.interrupts > subject.new_tokens
        assert not counters.padded_steps

    def test_without_overlap(self, subject):
        with subject.open("deferred", disable_overlap_schedule=True) as (engine, counters):
            subject.check(engine)
        assert counters.replays
        assert not counters.overlapped_replays

    def test_more_requests_and_tokens_than_any_recording(self, subject):
        with subject.open("deferred", chunked_prefill_size=-1) as (engine, _):
            subject.check(engine, subject.prompts * 2, logprob_start_len=0)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("model", "mistake"),
    [
        ("llama", WRONG_BASE),
        ("llama-yarn", rope("default")),
        ("mistral", {"sliding_window": WINDOW + 1}),
    ],
)
def test_the_comparison_catches_a_wrong_config(subject, platform, mistake):
    with (
        subject.open(platform, json_model_override_args=mistake) as (engine, _),
        pytest.raises(AssertionError, match=r"logprob \d+|Token \d+ is"),
    ):
        subject.check(engine)


def test_default_initialization_would_hide_the_wrong_base(tiny_llama, tmp_path):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny_llama))
    model.save_pretrained(tmp_path)
    with open_engine(str(tmp_path), "cpu", json_model_override_args=WRONG_BASE) as (engine, _):
        check_greedy(engine, Reference(tmp_path), branching_prompts(), 8, logprob_start_len=0)
