"""Pooling in bfloat16, for a decoder with its graphs and for an encoder."""

import pytest
import torch

from tests.gpu.test_engine import open_engine
from tests.support.encoders import Checkpoint, unit
from tests.support.parity import branching_prompts


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_mean_pooling_matches_transformers(tmp_path, model_type):
    model, prompts = Checkpoint(tmp_path, model_type), branching_prompts()
    model.add_modules(("Pooling", {"pooling_mode_mean_tokens": True}))
    with open_engine(model.path, is_embedding=True, dtype="bfloat16") as engine:
        results = engine.encode(input_ids=prompts)
    for prompt, result in zip(prompts, results, strict=True):
        found, expected = torch.tensor(result["embedding"]), model.run(prompt).mean(0)
        assert (unit(found) - unit(expected)).norm() < 0.1
