"""Checks that `enable_deterministic_inference` makes results bit-equal, on any device.

```python
class TestOnMyDevice(DeterminismSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def keywords(cls, tiny_llama):
        return {"model_path": tiny_llama, "device": "mine", "dtype": "bfloat16"}
```

Each value of `keywords` starts four engines, and at most two of them are open at once.
"""

import random
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from graftwork import Engine
from tests.support.parity import assert_no_page_lost

GREEDY = {"temperature": 0}
SAMPLING = [
    GREEDY,
    {"temperature": 1.0},
    GREEDY,
    {"temperature": 0.8, "top_p": 0.9},
    GREEDY | {"frequency_penalty": 0.5, "logit_bias": {"7": 2.0}},
    {"temperature": 1.2, "top_k": 20, "repetition_penalty": 1.3},
    GREEDY,
    {"temperature": 0.7, "min_p": 0.05},
    GREEDY,
    {"temperature": 1.0},
]
PAGE_SIZE = 16
_OUTPUT = ("output_token_logprobs", "output_top_logprobs")
_INPUT = ("input_token_logprobs", "input_top_logprobs")


@dataclass(frozen=True)
class Probe:
    name: str
    prompt: list[int]
    parameters: dict
    num_top: int


def make_probes(scale, new_tokens):
    """Ten requests, some with common prefixes. The longest prompt has `90 * scale` tokens."""
    rng = random.Random(0)

    def draw(count):
        return [rng.randrange(256) for _ in range(count)]

    trunk = draw(40 * scale)
    prompts = [trunk + draw(count) for count in (13, 1, 50 * scale, 8)]
    prompts += [draw(count) for count in (1, 15, 16, 17, 33 * scale)] + [prompts[0]]
    rng.shuffle(prompts)
    common = {"ignore_eos": True}
    return [
        Probe(
            f"request {index} ({len(prompt)} tokens, {sampling})",
            prompt,
            common | sampling | {"sampling_seed": index, "max_new_tokens": new_tokens - index % 4},
            num_top=(3, 1, 20, 8)[index % 4],
        )
        for index, (prompt, sampling) in enumerate(zip(prompts, SAMPLING, strict=True))
    ]


def generate(engine, probes, *, score_prompts):
    """One batch. Prompts that are scored take nothing from the cache."""
    return engine.generate(
        input_ids=[probe.prompt for probe in probes],
        sampling_params=[probe.parameters for probe in probes],
        return_logprob=True,
        top_logprobs_num=[probe.num_top for probe in probes],
        logprob_start_len=0 if score_prompts else -1,
    )


def forget(engine):
    assert engine.flush_cache().success


def total(metas, key):
    return sum(meta[key] for meta in metas)


class Baseline:
    """What each probe gives alone, in one piece, and with nothing cached."""

    def __init__(self, engine, probes):
        self.probes = probes
        self.results = {}
        for probe in probes:
            forget(engine)
            [self.results[probe.name]] = generate(engine, [probe], score_prompts=True)

    def check(self, engine, probes=None, *, score_prompts=False):
        """Run one batch, demand the same bits, and return each `meta_info`."""
        probes = probes or self.probes
        results = generate(engine, probes, score_prompts=score_prompts)
        for probe, result in zip(probes, results, strict=True):
            expected = self.results[probe.name]
            for key in (*_INPUT, *_OUTPUT) if score_prompts else _OUTPUT:
                count = len(probe.prompt) if key in _INPUT else probe.parameters["max_new_tokens"]
                entries, wanted = result["meta_info"][key], expected["meta_info"][key]
                assert len(entries) == count
                for index, (entry, alone) in enumerate(zip(entries, wanted, strict=True)):
                    assert entry == alone, f"{probe.name}, {key}[{index}]: {entry}, not {alone}."
            assert result["output_ids"] == expected["output_ids"]
        return [result["meta_info"] for result in results]


class DeterminismSuite:
    """Subclasses give the class-scoped fixture `keywords`, which go to each `Engine`."""

    scale = 1
    """Multiplies the longer prompts. Raise it to cross a kernel's tiles and splits."""
    new_tokens = 24

    @classmethod
    @contextmanager
    def open(cls, keywords, **options):
        defaults = {
            "enable_deterministic_inference": True,
            "skip_tokenizer_init": True,
            "page_size": PAGE_SIZE,
            "max_total_tokens": 2048 * cls.scale,
            "chunked_prefill_size": 512 * cls.scale,
        }
        with Engine(**defaults | keywords | options) as engine:
            yield engine
            assert_no_page_lost(engine)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, keywords):
        with cls.open(keywords) as engine:
            yield engine

    @pytest.fixture(scope="class")
    @classmethod
    def baseline(cls, engine):
        return Baseline(engine, make_probes(cls.scale, cls.new_tokens))

    @pytest.mark.parametrize(
        "members", [slice(6), slice(None), slice(None, 3, -1)], ids=["6", "10", "6-reversed"]
    )
    def test_batched_cold_then_cached(self, engine, baseline, members):
        probes = baseline.probes[members]
        forget(engine)
        assert total(baseline.check(engine, probes, score_prompts=True), "cached_tokens") == 0
        assert total(baseline.check(engine, probes), "cached_tokens") > 0

    def test_sharing_a_prefix_in_the_step_that_computes_it(self, engine, baseline):
        forget(engine)
        assert total(baseline.check(engine), "cached_tokens") > 0

    def test_alone_and_cached(self, engine, baseline):
        probe = max(baseline.probes, key=lambda probe: len(probe.prompt))
        baseline.check(engine)
        assert total(baseline.check(engine, [probe]), "cached_tokens") > 0

    def test_an_output_scores_the_same_as_a_prompt(self, engine, baseline):
        probe = next(probe for probe in baseline.probes if probe.parameters["temperature"] == 0)
        alone = baseline.results[probe.name]
        scored = engine.generate(
            input_ids=probe.prompt + alone["output_ids"],
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=len(probe.prompt) - 1,
        )
        expected = alone["meta_info"]["output_token_logprobs"]
        assert scored["meta_info"]["input_token_logprobs"][1:] == expected

    @pytest.mark.parametrize("mixed", [True, False], ids=["mixed", "unmixed"])
    def test_chunked(self, keywords, baseline, mixed):
        size = (19 if mixed else 32) * self.scale
        with self.open(keywords, chunked_prefill_size=size, enable_mixed_chunk=mixed) as engine:
            baseline.check(engine, score_prompts=True)
            forget(engine)
            assert total(baseline.check(engine), "cached_tokens") > 0

    def test_retracted(self, keywords, baseline):
        longest = max(len(probe.prompt) for probe in baseline.probes) + self.new_tokens
        options = {
            "max_total_tokens": longest + 2 * PAGE_SIZE,
            "schedule_conservativeness": 0,
            "chunked_prefill_size": 24 * self.scale,
        }
        with self.open(keywords, **options) as engine:
            assert total(baseline.check(engine, score_prompts=True), "num_retractions") > 0
            assert total(baseline.check(engine), "num_retractions") > 0
