"""`cpu_offload_gb`: kernels in graphs read weights from the host."""

import pytest
import torch

from tests.gpu.test_engine import open_engine

SMALL = {"max_running_requests": 2, "chunked_prefill_size": 64, "max_total_tokens": 1024}


@pytest.mark.parametrize(
    ("name", "options"), [("llama", {}), ("llama", {"quantization": "fp8"}), ("mixtral", {})]
)
def test_results_are_the_same_and_the_gpu_holds_less(sized, name, options):
    path, params = sized(name), {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    logprobs, held = [], []
    for gib in (0, 1):
        with open_engine(path, cpu_offload_gb=gib, **SMALL, **options) as engine:
            held.append(torch.cuda.memory_allocated())
            meta = engine.generate(
                input_ids=list(range(100)), sampling_params=params, return_logprob=True
            )["meta_info"]
            logprobs.append([entry[0] for entry in meta["output_token_logprobs"]])
        held[-1] -= torch.cuda.memory_allocated()
    assert logprobs[1] == pytest.approx(logprobs[0], abs=0.02)
    assert held[0] - held[1] > 2**24
