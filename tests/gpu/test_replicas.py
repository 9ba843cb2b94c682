"""Two replicas that share the one card."""

import pytest
import torch

from graftwork import Engine
from graftwork.api import ConfigurationError
from tests.gpu.test_engine import TOLERANCE
from tests.support.engines import GREEDY, PROMPT
from tests.support.reference import Reference

SMALL = {"device": "cuda", "max_total_tokens": 4096, "max_running_requests": 4}


def test_two_replicas_on_one_card(sized):
    path = sized("llama")
    options = SMALL | {"dp_size": 2, "gpu_id_step": 0, "disable_prefill_cuda_graph": True}
    with Engine(model_path=str(path), skip_tokenizer_init=True, **options) as engine:
        results = engine.generate(None, GREEDY, [PROMPT] * 2, return_logprob=True)
    assert [result["meta_info"]["dp_rank"] for result in results] == [0, 1]
    reference = Reference(path, device="cuda")
    for result in results:
        reference.assert_matches(PROMPT, result, tolerance=TOLERANCE)


def test_an_absent_gpu_is_refused(sized):
    count = torch.cuda.device_count()
    options = SMALL | {"base_gpu_id": count, "in_process": True}
    with pytest.raises(ConfigurationError, match=f"this process sees {count}"):
        Engine(model_path=str(sized("llama")), skip_tokenizer_init=True, **options)
