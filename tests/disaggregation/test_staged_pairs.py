"""Stages and DP attention on both sides, with small pools."""

import pytest

from tests.support import deferred_ranks
from tests.support.disaggregation import (
    STAGED_PARTNERS,
    check_retraction,
    open_layouts,
    total,
    write_deep,
)
from tests.support.engines import GREEDY, PLATFORMS
from tests.support.parity import branching_prompts, check_greedy
from tests.support.reference import Reference

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

LONG = list(range(10, 110))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_deep(tmp_path_factory.mktemp("model"), "deepseek_v3")


@pytest.fixture(scope="module")
def reference(path):
    return Reference(path)


@pytest.fixture(scope="module", params=PLATFORMS)
def pair(request, path, tmp_path_factory):
    decode = STAGED_PARTNERS | {"max_total_tokens": 128, "schedule_conservativeness": 0}
    prefill = STAGED_PARTNERS | {"max_total_tokens": 128, "enable_hierarchical_cache": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(deferred_ranks.FOLDER_VARIABLE, str(tmp_path_factory.mktemp("counters")))
        with open_layouts(path, request.param, prefill, decode) as pair:
            yield pair


def test_matches_transformers(pair, reference):
    check_greedy(pair, reference, [*branching_prompts(), LONG], 6, logprob_start_len=0)


@pytest.mark.parametrize("dp_rank", [0, 1])
def test_with_idle_replicas(pair, reference, dp_rank):
    check_greedy(pair, reference, [LONG[dp_rank + 1 :], [5]], 4, routed_dp_rank=dp_rank)


def test_retraction(pair, reference):
    prompts = [[seed, *LONG[:52]] for seed in range(2)]
    check_retraction(pair, reference, prompts, 20, routed_dp_rank=1)


def test_aborts_at_any_moment_harm_no_neighbour(pair, reference):
    for round_ in range(6):
        prompts = [[round_, index, *LONG[:50]] for index in range(3)]
        ids = [f"{round_} {index}" for index in range(3)]
        calls = zip(prompts, ids, strict=True)
        started = [pair.start(None, GREEDY, prompt, rid=rid) for prompt, rid in calls]
        for _ in range(round_):
            total(pair.prefill, "num_steps")  # Each lets the loop go round once.
        pair.prefill.abort_request(ids[0])
        pair.decode.abort_request(ids[1])
        results = [[half.result(120) for half in halves][1] for halves in started]
        assert len(results[2]["output_ids"]) == 8
        reference.assert_matches(prompts[2], results[2])
    pair.assert_at_rest()
