"""Quantized checkpoints, written without their packers, and the weights that they stand for."""

from pathlib import Path

from tests.support.engines import state
from tests.support.parity import branching_prompts, check_greedy
from tests.support.reference import Reference
from tests.support.variants import DEEPSEEK

WIDE = {"hidden_size": 128, "intermediate_size": 256}
EXPERTS = WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": WIDE,
    "qwen2": WIDE,
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 128},
    "gpt_oss": EXPERTS | {"head_dim": 16, "max_position_embeddings": 131072},
    "deepseek_v3": DEEPSEEK | WIDE | {"intermediate_size": 160, "moe_intermediate_size": 96},
}


def assert_serves_packed(engine, unpacked):
    """It answers as transformers does with the float32 checkpoint, in under half the memory."""
    check_greedy(engine, Reference(unpacked), branching_prompts()[:2], 3, logprob_start_len=0)
    plain = Path(unpacked, "model.safetensors").stat().st_size
    assert state(engine)["memory_usage"]["weight"] * 2**30 < plain / 2
