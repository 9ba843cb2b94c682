"""The hierarchical cache, with pinned memory and a stream for its copies."""

import pytest

from tests.gpu.test_engine import open_engine
from tests.support.tiers import ask, flush, prompt, stored_in

SMALL = {
    "enable_hierarchical_cache": True,
    "hicache_ratio": 4,
    "max_running_requests": 2,
    "chunked_prefill_size": 256,
    "piecewise_cuda_graph_max_tokens": 32,
    "max_total_tokens": 528,
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "hicache_write_policy": "write_back",
            "hicache_io_backend": "direct",
            "hicache_mem_layout": "layer_first",
        },
    ],
    ids=["default", "write_back"],
)
def test_a_prefix_returns_from_the_host_and_from_files(sized, tmp_path, options):
    files, ids = stored_in("file", path=str(tmp_path)), prompt(0, 500)
    with open_engine(sized("llama"), **SMALL | files | options) as engine:
        ask(engine, ids)
        # The same kernels then read the same bytes, wherever those have been.
        logprobs, found = ask(engine, ids)
        expected = pytest.approx(logprobs, abs=1e-3)
        assert found == (496, 0, 0)
        ask(engine, prompt(1, 520))
        assert ask(engine, ids) == (expected, (0, 496, 0))
        flush(engine)
        ask(engine, prompt(2, 520))
        assert ask(engine, ids) == (expected, (0, 0, 496))
