import pytest

from graftwork.api import ConfigurationError
from graftwork_hardware_accelerator.options import GraphOptions
from graftwork_hardware_cuda.detection import why_unusable


def sizes(**options):
    return GraphOptions(**options).decode_sizes(256), GraphOptions(**options).mixed_sizes()


def test_sizes_reach_their_limits():
    decode, mixed = sizes(cuda_graph_max_bs=20, piecewise_cuda_graph_max_tokens=100)
    assert (decode, mixed) == ([1, 2, 4, 8, 16, 20], [16, 32, 64, 100])
    assert [each[-1] for each in sizes()] == [256, 2048]
    assert sizes(cuda_graph_bs=(5, 3, 5), piecewise_cuda_graph_tokens=(7,)) == ([3, 5], [7])


@pytest.mark.parametrize(
    ("options", "captured"),
    [
        ({"disable_cuda_graph": True}, [False, False]),
        ({"disable_decode_cuda_graph": True}, [False, True]),
        ({"disable_prefill_cuda_graph": True}, [True, False]),
        ({"enable_piecewise_cuda_graph": False}, [True, False]),
    ],
)
def test_each_phase_can_be_turned_off(options, captured):
    assert [bool(each) for each in sizes(**options)] == captured


@pytest.mark.parametrize(
    "options", [{"cuda_graph_bs": (0, 4)}, {"cuda_graph_bs": (64,), "cuda_graph_max_bs": 8}]
)
def test_impossible_sizes_are_refused(options):
    with pytest.raises(ConfigurationError, match="cuda_graph_bs holds"):
        sizes(**options)


def test_hidden_gpus_are_named_as_the_reason(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES" in why_unusable()
