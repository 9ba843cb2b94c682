"""Engines and workloads for comparisons with a `Reference`."""

import random
from contextlib import contextmanager

from graftwork import Engine
from tests.support.deferred import Deferred
from tests.support.reference import LOGPROBS, TOLERANCE


@contextmanager
def open_engine(path, platform, plugins=(), **options):
    """A float32 engine and its platform's counters, if any. It must end with every page free."""
    deferred = Deferred() if platform == "deferred" else None
    where = deferred.keywords if deferred else {"device": platform, "in_process": True}
    where["plugins"] = [*where.get("plugins", ()), *plugins]
    defaults = {"dtype": "float32", "skip_tokenizer_init": True, "max_total_tokens": 1024}
    with Engine(model_path=path, **defaults | where | options) as engine:
        if deferred:
            deferred.counters.reset()
        yield engine, deferred.counters if deferred else None
        assert_no_page_lost(engine)
    if deferred:
        assert deferred.counters.hidden_syncs == []


def assert_no_page_lost(engine):
    state = engine.get_server_info()["internal_states"][0]
    assert state["num_used_pages"] == 0
    assert state["num_free_pages"] + state["num_cached_pages"] == state["num_pages"]
    if total := state.get("num_sliding_pages"):
        assert state["num_free_sliding_pages"] + state["num_cached_sliding_pages"] == total


def branching_prompts(vocab_size=256):
    """Prompts whose common prefixes form a tree, and that end before, at and after page edges."""
    rng = random.Random(0)

    def draw(count):
        return [rng.randrange(vocab_size) for _ in range(count)]

    trunk = draw(32)
    branch = trunk + draw(16)
    return [branch + draw(1), draw(1), trunk + draw(7), draw(15), branch + draw(13), trunk, branch]


def check_greedy(engine, reference, prompts, new_tokens, *, tolerance=TOLERANCE, **keywords):
    """Generate as one batch, compare it all with the reference, and return each `meta_info`.

    Outputs differ in length, so that the batch shrinks through each padded size.
    """
    lengths = [new_tokens - index % new_tokens for index in range(len(prompts))]
    parameters = [{"temperature": 0, "max_new_tokens": n, "ignore_eos": True} for n in lengths]
    keywords = LOGPROBS | keywords
    results = engine.generate(input_ids=prompts, sampling_params=parameters, **keywords)
    for prompt, length, result in zip(prompts, lengths, results, strict=True):
        meta = result["meta_info"]
        assert len(result["output_ids"]) == length
        assert meta["cached_tokens"] < meta["prompt_tokens"] == len(prompt)
        if keywords["return_logprob"]:
            assert len(meta["output_token_logprobs"]) == len(meta["output_top_logprobs"]) == length
        if (start := keywords.get("logprob_start_len")) is not None:
            assert len(meta["input_token_logprobs"]) == len(prompt) - start
            assert len(meta["input_top_logprobs"]) == len(prompt) - start
        reference.assert_matches(prompt, result, tolerance=tolerance)
    return [result["meta_info"] for result in results]


def assert_serves(path, reference, **options):
    with open_engine(path, "cpu", **options) as (engine, _):
        check_greedy(engine, reference, branching_prompts()[:2], 4, logprob_start_len=0)
