"""`cpu_offload_gb`, on a platform that only counts the host's memory."""

import pytest

from graftwork.api import ConfigurationError
from tests.support.deferred import Deferred
from tests.support.engines import small_engine
from tests.support.loading import behaviour, outputs

# The elements of the matrices in both of the tiny model's layers.
IN_LAYERS = 2 * 64 * (128 + 64 + 3 * 96)


@pytest.mark.parametrize(
    ("options", "allowed", "expected"),
    [
        ({}, 100_000, 4 * 64 * (128 + 64 + 192)),
        ({"quantization": "fp8"}, 2**30, IN_LAYERS),
        pytest.param({"model_impl": "transformers"}, 2**30, 4 * IN_LAYERS, marks=pytest.mark.full),
    ],
)
def test_layers_are_offloaded_up_to_the_allowance(tiny_llama, options, allowed, expected):
    wanted, _ = behaviour(tiny_llama, **options)
    saver = {"enable_memory_saver": True, "max_running_requests": 1, "chunked_prefill_size": 8}
    options = options | saver | {"cpu_offload_gb": allowed / 2**30}
    deferred = Deferred()
    with small_engine(tiny_llama, **deferred.keywords, **options) as engine:
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert engine.update_weights_from_disk(tiny_llama)[0]
        assert [t[0] for t in outputs(engine)] == pytest.approx([t[0] for t in wanted], abs=1e-4)
        assert deferred.counters.replays
        assert deferred.counters.host_bytes == expected


def test_a_cpu_refuses_it(tiny_llama):
    with pytest.raises(ConfigurationError, match="can't do cpu_offload_gb"):
        small_engine(tiny_llama, cpu_offload_gb=1)
