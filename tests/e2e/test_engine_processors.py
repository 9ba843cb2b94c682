"""Logit processors, named and custom."""

import subprocess
import sys

import pytest
import torch

from graftwork import CustomLogitProcessor
from graftwork.api import EngineError, LogitProcessor, Provider, RequestError, hookimpl
from graftwork_sampling_torch.custom import (
    DisallowedTokensLogitsProcessor,
    Qwen3ThinkingBudgetLogitProcessor,
    ThinkingBudgetLogitProcessor,
)
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engines import (
    GREEDY,
    PLATFORMS,
    PROMPT,
    assert_at_rest,
    plain_request,
    platform_keywords,
    small_engine,
)
from tests.support.pacing import pause_after

FAULTS = {
    "raises": (lambda logits: 1 / 0, "ZeroDivisionError"),
    "exits": (lambda logits: sys.exit(1), "SystemExit"),
    "none": (lambda logits: None, "returned NoneType"),
    "shape": (lambda logits: logits[:, :5], "floats of shape"),
    "integers": (lambda logits: logits.long(), "floats of shape"),
}
BAD_VALUES = {"nan": (torch.nan, "returned NaN"), "empty": (-torch.inf, "left no token")}


class Faulty(LogitProcessor):
    def process(self, batch):
        for row, request in zip(batch.logits, batch.requests, strict=True):
            fault = request.custom_params.get("fault") if len(request.output_ids) == 2 else None
            if fault in FAULTS:
                return FAULTS[fault][0](batch.logits.zero_())
            if fault:
                row.fill_(BAD_VALUES[fault][0])
        return batch.logits


class Plugin:
    @hookimpl
    def graftwork_logit_processors(self):
        yield Provider("faulty", Faulty)
        yield Provider("unbuildable", "no_such_module:Processor")


class Counting(CustomLogitProcessor):
    """Forces the last token plus `step`."""

    def __call__(self, logits, custom_param_list=None):
        for row, params in zip(logits, custom_param_list, strict=True):
            request = params["__req__"]
            row[(request.origin_input_ids + request.output_ids)[-1] + params["step"]].fill_(
                torch.inf
            )
        return logits


class Budget(ThinkingBudgetLogitProcessor):
    THINKING_START_TOKEN_ID, THINKING_END_TOKEN_ID, NEW_LINE_TOKEN_ID = 260, 261, 262


@pytest.fixture(scope="module", params=PLATFORMS)
def shared_engine(request, tiny_llama):
    keywords = platform_keywords(request.param)
    keywords["plugins"] = [*keywords.get("plugins", ()), Plugin()]
    options = {"enable_custom_logit_processor": True, "skip_tokenizer_init": True}
    with small_engine(tiny_llama, max_running_requests=4, **options, **keywords) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert_at_rest(shared_engine)


def with_params(**custom_params):
    return GREEDY | {"custom_params": custom_params}


def test_each_request_gets_its_own_processor_params_and_tokens(engine):
    engine.pause_generation()
    stream = engine.generate(
        None,
        [with_params(step=1), GREEDY, with_params(step=3)],
        [PROMPT] * 3,
        custom_logit_processor=[Counting.to_str(), None, Counting.to_str()],
        return_logprob=True,
        stream=True,
    )
    pause_after(engine, 3, "retract")
    engine.continue_generation()
    results = {chunk["index"]: chunk for chunk in stream}
    assert results[0]["output_ids"] == list(range(9, 17))
    assert results[1]["output_ids"] == plain_request(engine)
    assert results[2]["output_ids"] == list(range(11, 35, 3))
    assert {entry[0] for entry in results[0]["meta_info"]["output_token_logprobs"]} == {0}


@pytest.mark.parametrize(
    "how",
    [
        {"logit_processors": ["disallowed_tokens"]},
        {"custom_logit_processor": DisallowedTokensLogitsProcessor.to_str()},
    ],
    ids=["named", "custom"],
)
def test_disallowed_tokens(engine, how):
    banned = plain_request(engine)
    biased = engine.generate(None, GREEDY | {"logit_bias": dict.fromkeys(banned, -100)}, PROMPT)
    result = engine.generate(None, with_params(token_ids=banned), PROMPT, **how)
    assert result["output_ids"] == biased["output_ids"]
    for token_ids in ([-1], [VOCAB_SIZE], "all", None, list(range(VOCAB_SIZE))):
        with pytest.raises(RequestError, match="token_ids"):
            engine.generate(None, with_params(token_ids=token_ids), PROMPT, **how)


@pytest.mark.parametrize(
    "how",
    [{"logit_processors": ["thinking_budget"]}, {"custom_logit_processor": Budget.to_str()}],
    ids=["named", "custom"],
)
def test_a_thinking_budget_closes_the_latest_block(engine, how):
    params = with_params(thinking_budget=4, thinking_token_ids=[260, 261, 262])
    params["logit_bias"] = {7: 100}
    prompts = [[260, 5, 261, 6, 260, 5], [260, 5, 261]]
    thinking, done = engine.generate(None, params, prompts, **how)
    assert thinking["output_ids"] == [7, 7, 7, 262, 261, 7, 7, 7]
    assert done["output_ids"] == [7] * 8


def test_named_processors_run_before_a_custom_one(engine):
    params = with_params(step=1, token_ids=[9, 10])
    both = {"logit_processors": ["disallowed_tokens"], "custom_logit_processor": Counting.to_str()}
    assert engine.generate(None, params, PROMPT, **both)["output_ids"] == list(range(9, 17))


@pytest.mark.parametrize("fault", [*FAULTS, *BAD_VALUES])
def test_a_faulty_processor_fails_only_its_own_request(engine, fault):
    engine.pause_generation()
    good, bad = (
        engine.generate(
            None, with_params(fault=f), PROMPT, logit_processors=["faulty"], stream=True
        )
        for f in (None, fault)
    )
    engine.continue_generation()
    with pytest.raises(EngineError, match=f"processor faulty .*{(FAULTS | BAD_VALUES)[fault][1]}"):
        list(bad)
    assert list(good)[-1]["output_ids"] == plain_request(engine)


def test_processors_that_cant_be_used(engine):
    qwen = Qwen3ThinkingBudgetLogitProcessor.to_str()
    for keywords, error, message in [
        ({"logit_processors": ["fawlty"]}, RequestError, "Usable here: .*faulty"),
        ({"logit_processors": "faulty"}, RequestError, "logit_processors is invalid"),
        ({"logit_processors": ["unbuildable"]}, EngineError, "unbuildable.*can't be imported"),
        ({"custom_logit_processor": "{}"}, RequestError, "can't be loaded"),
        ({"custom_logit_processor": '{"callable": "00"}'}, RequestError, "can't be loaded"),
        ({"custom_logit_processor": qwen}, RequestError, "Qwen3Thinking.*markers"),
    ]:
        with pytest.raises(error, match=message):
            engine.generate(None, GREEDY, PROMPT, **keywords)
    with pytest.raises(RequestError, match="custom_params must be JSON"):
        engine.generate(None, with_params(f=print), PROMPT, logit_processors=["faulty"])


def test_only_custom_processors_need_the_operators_consent(tiny_llama):
    with small_engine(tiny_llama, skip_tokenizer_init=True) as engine:
        with pytest.raises(RequestError, match="enable_custom_logit_processor"):
            engine.generate(None, GREEDY, PROMPT, custom_logit_processor=Counting.to_str())
        params = with_params(token_ids=[n for n in range(VOCAB_SIZE) if n != 3])
        result = engine.generate(None, params, PROMPT, logit_processors=["disallowed_tokens"])
        assert result["output_ids"] == [3] * 8


@pytest.mark.full
def test_a_scripts_class_and_its_globals_reach_the_child(tiny_llama):
    script = f"""
import math
from graftwork import CustomLogitProcessor, Engine

TOKEN = 42

class Forcing(CustomLogitProcessor):
    def __call__(self, logits, custom_param_list=None):
        assert custom_param_list == [None]
        logits[:, TOKEN] = math.inf
        return logits

options = dict(device="cpu", skip_tokenizer_init=True, enable_custom_logit_processor=True)
engine = Engine(model_path={tiny_llama!r}, max_total_tokens=512, **options)
print(engine.generate(None, {GREEDY}, [1], custom_logit_processor=Forcing.to_str())["output_ids"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{[42] * 8}\n"
