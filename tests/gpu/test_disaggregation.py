"""A prefill process and a decode process that share the one card."""

from tests.gpu.test_engine import TOLERANCE
from tests.support.disaggregation import open_pair, total
from tests.support.parity import branching_prompts, check_greedy
from tests.support.reference import Reference

SMALL = {"max_total_tokens": 4096, "max_running_requests": 4, "chunked_prefill_size": 256}


def check_two_processes(path, device, **options):
    options = SMALL | {"in_process": False, "dtype": "auto"} | options
    prompts = [*branching_prompts()[:4], [index * 7 % 250 for index in range(400)]]
    with open_pair(str(path), device, **options) as pair:
        reference = Reference(path, device="cuda" if device == "cuda" else "cpu")
        check_greedy(pair, reference, prompts, 6, tolerance=TOLERANCE)
        check_greedy(pair, reference, prompts[2:], 3, tolerance=TOLERANCE, logprob_start_len=1)
        page_size = pair.decode.get_server_info()["page_size"]
        assert total(pair.decode, "num_transferred_pages") * page_size >= 400


def test_two_processes_on_one_card(sized):
    check_two_processes(sized("llama"), "cuda")
