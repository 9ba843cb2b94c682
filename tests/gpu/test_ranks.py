"""Two ranks that share the one card, and so talk over Gloo."""

from graftwork import Engine
from tests.gpu.test_engine import TOLERANCE
from tests.support.parity import branching_prompts, check_greedy
from tests.support.reference import Reference

SMALL = {"device": "cuda", "max_total_tokens": 4096, "max_running_requests": 4}


def test_two_ranks_on_one_card(sized):
    path = sized("llama")
    options = SMALL | {"tp_size": 2, "gpu_id_step": 0, "chunked_prefill_size": 256}
    with Engine(model_path=str(path), skip_tokenizer_init=True, **options) as engine:
        reference = Reference(path, device="cuda")
        check_greedy(engine, reference, branching_prompts()[:3], 6, tolerance=TOLERANCE)
