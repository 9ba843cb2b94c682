"""Packed checkpoints in bfloat16 with graphs on, against transformers on what they stand for."""

import random
from pathlib import Path

import pytest

from tests.gpu.test_engine import TOLERANCE, draw, open_engine
from tests.support.engines import state
from tests.support.packers import write_quantized
from tests.support.parity import check_greedy
from tests.support.reference import Reference

# Inputs in e4m3 move these logprobs with a deviation of up to 0.17.
ROUNDING_INPUTS = 4 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "model", "options", "tolerance"),
    [
        ("awq", "granite", {}, TOLERANCE),
        ("gptq-reordered", "granite", {}, TOLERANCE),
        ("int8", "granite", {}, ROUNDING_INPUTS),
        ("gptq-symmetric", "mixtral", {}, TOLERANCE),
        ("modelopt-nvfp4", "mixtral", {}, TOLERANCE),
        ("mxfp4", "gpt_oss", {}, TOLERANCE),
        ("fp8-blocks", "deepseek_v3", {}, ROUNDING_INPUTS),
        # Packing on load rounds as these two checkpoints were rounded, but for ties.
        ("fp8-rows", "mixtral", {"quantization": "fp8"}, ROUNDING_INPUTS),
        ("modelopt-nvfp4", "granite", {"modelopt_quant": "nvfp4"}, 2 * TOLERANCE),
    ],
)
def test_matches_the_dequantized_weights(sized, tmp_path, name, model, options, tolerance):
    packed, unpacked = write_quantized(sized(model), tmp_path, name)
    reference, rng = Reference(unpacked, device="cuda"), random.Random(0)
    prompts = [draw(rng, length) for length in (1, 17, 40, 129, 300)]
    with open_engine(sized(model) if options else packed, **options) as engine:
        check_greedy(engine, reference, prompts, 8, tolerance=tolerance)
        held = state(engine)["memory_usage"]["weight"] * 2**30
    assert held < 0.9 * Path(sized(model), "model.safetensors").stat().st_size
