"""Draws, penalties and masks agree with plain loops over transformers' logits."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.checkpoints import EOS_ID
from tests.support.engines import PLATFORMS
from tests.support.parity import branching_prompts, open_engine
from tests.support.reference import TOLERANCE, assert_greedy

PROMPT = [5, 80, 200]
DRAWS = 1000
WARPERS = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}


@pytest.fixture(scope="module", params=PLATFORMS)
def engine(request, tiny_llama):
    with open_engine(tiny_llama, request.param, max_running_requests=64) as (engine, _):
        yield engine


def distribution(logits, temperature=1.0, **filters):
    """Each filter judges the whole distribution, and a token must pass them all."""
    scaled = logits[None].double() / temperature
    kept = torch.ones_like(scaled, dtype=torch.bool)
    for name, value in filters.items():
        kept &= WARPERS[name](value)(None, scaled).isfinite()
    return scaled.masked_fill(~kept, -torch.inf).softmax(-1)[0]


def fit(token_ids, probabilities):
    """The p-value of a chi-square test, with rare tokens pooled."""
    observed = torch.bincount(torch.tensor(token_ids), minlength=len(probabilities)).double()
    expected = probabilities * len(token_ids)
    if observed[expected == 0].any():
        return 0.0
    rare = expected < 5
    pooled = [torch.cat([x[~rare], x[rare].sum(0, keepdim=True)]) for x in (observed, expected)]
    return chisquare(*(counts[pooled[1] > 0] for counts in pooled)).pvalue


def draw(engine, count, prompts=None, **parameters):
    seeded = [{**parameters, "ignore_eos": True, "sampling_seed": seed} for seed in range(count)]
    results = engine.generate(input_ids=prompts or [PROMPT] * count, sampling_params=seeded)
    return [result["output_ids"] for result in results]


FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6},
    {"temperature": 1.0, "top_k": 24},
    {"temperature": 0.8, "top_p": 0.6},
    {"temperature": 1.0, "min_p": 0.15},
    {"temperature": 1.3, "top_k": 20, "top_p": 0.5, "min_p": 0.05},
]


@pytest.mark.parametrize(
    "parameters",
    FILTERS,
    ids=lambda parameters: ",".join(f"{name}={value}" for name, value in parameters.items()),
)
@pytest.mark.parametrize(
    "engine", ["cpu", pytest.param("deferred", marks=pytest.mark.full)], indirect=True
)
def test_first_tokens_fit_the_distribution(engine, reference, parameters):
    drawn = [output[0] for output in draw(engine, DRAWS, max_new_tokens=1, **parameters)]
    logits = reference.logits(PROMPT)[-1]
    assert fit(drawn, distribution(logits, **parameters)) > 1e-3
    colder = parameters | {"temperature": parameters["temperature"] * 0.6}
    assert fit(drawn, distribution(logits, **colder)) < 1e-3


def test_pairs_of_tokens_fit_the_joint_distribution(engine, reference):
    """This fails if decoding ignores the parameters, or reuses the first position's noise."""
    first = distribution(reference.logits(PROMPT)[-1], top_k=3)
    joint = torch.zeros(len(first), len(first), dtype=torch.float64)
    for token_id in first.nonzero().flatten().tolist():
        second = distribution(reference.logits([*PROMPT, token_id])[-1], top_k=3)
        joint[token_id] = first[token_id] * second
    pairs = draw(engine, DRAWS, max_new_tokens=2, temperature=1.0, top_k=3)
    assert fit([a * len(first) + b for a, b in pairs], joint.flatten()) > 1e-3


def test_a_seed_gives_the_same_tokens_on_each_platform_and_after_retraction(engine, tiny_llama):
    prompts = branching_prompts()
    parameters = {"max_new_tokens": 20, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.5}
    expected = draw(engine, len(prompts), prompts, **parameters)
    pool = {"max_total_tokens": 96, "schedule_conservativeness": 0, "page_size": 2}
    with open_engine(tiny_llama, "deferred", **pool) as (cramped, _):
        assert draw(cramped, len(prompts), prompts, **parameters) == expected
        assert cramped.get_server_info()["internal_states"][0]["num_retractions"] > 0


def adjusted(logits, generated, parameters):
    logits = logits.clone()
    for token_id, count in Counter(generated).items():
        logits[token_id] -= parameters.get("frequency_penalty", 0) * count
        logits[token_id] -= parameters.get("presence_penalty", 0)
        logits[token_id] *= parameters.get("repetition_penalty", 1) ** -logits[token_id].sign()
    if len(generated) < parameters.get("min_new_tokens", 0):
        logits[[EOS_ID, *parameters.get("stop_token_ids", ())]] = -torch.inf
    for token_id, bias in parameters.get("logit_bias", {}).items():
        logits[int(token_id)] += bias
    return logits / (parameters["temperature"] or 1)


def assert_follows_the_loop(reference, prompt, parameters, result):
    output = result["output_ids"]
    logits = reference.logits(prompt + output[:-1])[len(prompt) - 1 :]
    rows = [adjusted(row, output[:index], parameters) for index, row in enumerate(logits)]
    if not parameters["temperature"]:
        assert_greedy(output, rows)
    expected = [float(row.log_softmax(0)[token]) for row, token in zip(rows, output, strict=True)]
    logprobs = [entry[0] for entry in result["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(expected, abs=TOLERANCE)


# A bias makes a few tokens repeat, so that the penalties have something to act on.
FAVOURITES = {"10": 7.0, "11": 6.0, "12": 5.0, "13": -100.0}
ADJUSTMENTS = [
    {"logit_bias": FAVOURITES},
    {"logit_bias": FAVOURITES, "frequency_penalty": 0.7},
    {"logit_bias": FAVOURITES, "presence_penalty": 1.5},
    {"logit_bias": FAVOURITES, "repetition_penalty": 1.8},
    {"frequency_penalty": -0.5, "presence_penalty": -1.0, "repetition_penalty": 0.7},
    {},
    {"logit_bias": FAVOURITES, "frequency_penalty": 0.4, "temperature": 0.7, "top_k": 4},
]


def check_adjustments(engine, reference):
    prompts = branching_prompts()
    common = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True, "sampling_seed": 1}
    parameters = [common | adjustment for adjustment in ADJUSTMENTS]
    results = engine.generate(input_ids=prompts, sampling_params=parameters, return_logprob=True)
    for case in zip(prompts, parameters, results, strict=True):
        assert_follows_the_loop(reference, *case)
    return results


def test_penalties_and_bias_in_one_batch(engine, reference):
    check_adjustments(engine, reference)
    # The second batch takes over rows that hold other requests' counts.
    check_adjustments(engine, reference)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_penalties_survive_retraction(tiny_llama, reference, platform):
    pool = {"max_total_tokens": 96, "schedule_conservativeness": 0, "page_size": 2}
    with open_engine(tiny_llama, platform, chunked_prefill_size=16, **pool) as (engine, _):
        results = check_adjustments(engine, reference)
    assert sum(result["meta_info"]["num_retractions"] for result in results) > 1


@pytest.mark.parametrize(("stop", "extra"), [(EOS_ID, {}), (42, {"stop_token_ids": [42]})])
def test_min_new_tokens_delays_a_stop_exactly(engine, reference, stop, extra):
    minimums = [0, 1, 2, 7]
    eager = {"temperature": 0, "max_new_tokens": 12, "logit_bias": {str(stop): 50.0}, **extra}
    parameters = [eager | {"min_new_tokens": minimum} for minimum in minimums]
    results = engine.generate(
        input_ids=[PROMPT] * len(minimums), sampling_params=parameters, return_logprob=True
    )
    for minimum, own, result in zip(minimums, parameters, results, strict=True):
        assert result["output_ids"][minimum:] == [stop]
        assert result["meta_info"]["finish_reason"]["matched"] == stop
        assert_follows_the_loop(reference, PROMPT, own, result)
