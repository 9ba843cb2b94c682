"""Models split over several processes, against transformers in float32."""

import pytest

from tests.support.adapters import Tuned, check_mixed, lora_paths
from tests.support.engines import state
from tests.support.parity import branching_prompts, check_greedy
from tests.support.ranks import open_ranks
from tests.support.reference import Reference

SHARDED = [
    "llama-biases",
    "qwen2",
    "qwen3",
    "gemma2",
    "phi3",
    "granitemoe",
    "mixtral",
    "qwen3_moe",
    "gpt_oss",
    "deepseek_v2",
    "deepseek_v3",
]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "tp_size"), [*((name, 3) for name in SHARDED), ("deepseek_v3", 2), ("llama", 4)]
)
def test_matches_transformers(variant, name, tp_size):
    """Three ranks divide nothing evenly, and two of them hold copies of one KV head."""
    reference = Reference(variant(name))
    with open_ranks(variant(name), tp_size, chunked_prefill_size=32) as engine:
        check_greedy(engine, reference, branching_prompts()[:3], 3, logprob_start_len=0)
        whole = sum(weight.nbytes for weight in reference.model.parameters())
        assert state(engine)["memory_usage"]["weight"] * 2**30 < 0.65 * whole


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text"])
def test_recurrent_layers_with_an_adapter(variant, name, tmp_path):
    reference = Reference(variant(name))
    tuned = Tuned(reference, tmp_path, target_modules=r".*(linear|self)_attn\.\w*proj\w*")
    references = {None: reference, "a": tuned}
    with open_ranks(variant(name), lora_paths=lora_paths(references)) as engine:
        check_mixed(engine, references, branching_prompts()[:3], 4)
