"""Default memory settings on a real model's shape. These need the whole GPU to themselves."""

import random

import pytest
import torch

from benchmarks.engines import open_engine
from tests.support.parity import assert_no_page_lost

# `make test` runs several files at once.
pytestmark = pytest.mark.full


@pytest.fixture(scope="module", params=["qwen3-0.6b", "llama-3.1-8b"])
def engine(request):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    with open_engine(request.param, {}) as engine:
        yield engine


def test_most_of_the_memory_left_is_kv(engine):
    usage = engine.get_server_info()["internal_states"][0]["memory_usage"]
    left = torch.cuda.mem_get_info()[1] / 2**30 - usage["weight"]
    assert usage["kvcache"] >= 0.8 * left


def test_the_most_demanding_mix_fits(engine):
    """Every row scores, filters and penalizes, while the longest prompts are read and scored."""
    info, rng = engine.get_server_info(), random.Random(0)
    lengths = [rng.randrange(1, 40) for _ in range(info["max_running_requests"] + 20)]
    lengths[-40:-36] = [info["max_req_input_len"] - 16, 8191, 9000, 2049]
    parameters = {
        "max_new_tokens": 16,
        "ignore_eos": True,
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "logit_bias": dict.fromkeys(range(200), 0.5),
    }
    results = engine.generate(
        input_ids=[rng.choices(range(10_000), k=length) for length in lengths],
        sampling_params=parameters,
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=[1024, *[5] * (len(lengths) - 1)],
    )
    assert [len(result["output_ids"]) for result in results] == [16] * len(lengths)
    assert_no_page_lost(engine)
