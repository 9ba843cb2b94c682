"""Models that take images, in bfloat16 with graphs and overlap on."""

import pytest
import torch

from tests.gpu.test_engine import TOLERANCE, open_engine
from tests.support.vision import (
    FAMILIES,
    VisionReference,
    assert_images_repeat_to_the_bit,
    mixed_prompts,
    write_vision_model,
)

TEXT = {"hidden_size": 512, "intermediate_size": 1024, "max_position_embeddings": 2048}
TOWER = {"hidden_size": 160, "intermediate_size": 428}  # Qwen's are as odd: 80 a head, and 3420.


def initialize(model):
    """Every layer passes on about what it gets, so each counts and bfloat16 stays close."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            spread = name.endswith("weight"), 0.2
        else:
            spread = 0, parameter[0].numel() ** -0.5
        parameter.data.normal_(*spread, generator=generator)
        parameter.data = parameter.data.bfloat16().float()


@pytest.mark.parametrize("family", FAMILIES)
def test_images_match_transformers(tmp_path, family):
    path = write_vision_model(tmp_path, family, TEXT, TOWER, initialize)
    reference = VisionReference(path)
    options = {"skip_tokenizer_init": False, "grammar_backend": "none", "chunked_prefill_size": 48}
    with open_engine(path, dtype="bfloat16", max_running_requests=8, **options) as engine:
        reference.check(engine, mixed_prompts(), tolerance=TOLERANCE, logprob_start_len=0)
        metas = reference.check(engine, mixed_prompts(), tolerance=TOLERANCE)
        assert metas[0]["cached_tokens"] > 0
        reference.check(engine, mixed_prompts()[2:3], tolerance=TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_images_are_deterministic(tmp_path, family):
    path = write_vision_model(tmp_path, family, TEXT, TOWER, initialize)
    options = {"skip_tokenizer_init": False, "grammar_backend": "none", "chunked_prefill_size": 48}
    options |= {"enable_deterministic_inference": True, "max_running_requests": 8}
    with open_engine(path, dtype="bfloat16", **options) as engine:
        assert_images_repeat_to_the_bit(engine)
