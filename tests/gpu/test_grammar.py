"""Grammars with graphs and overlap on, beside free requests."""

import json
import re

import pytest

from graftwork.registry import Setup
from tests.gpu.test_engine import open_engine
from tests.support.checkpoints import write_tokenizer

REGEX = "([a-f][0-9]é){12}"
SCHEMA = {"type": "array", "items": {"enum": ["東京", 7]}, "minItems": 3, "maxItems": 3}


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_constrained_and_free_requests_share_a_batch(sized, tmp_path, backend):
    entry = Setup({}).registry.find("grammar", backend)
    if not entry or entry.problem:
        pytest.skip(f"{backend} is not installed")
    write_tokenizer(tmp_path)
    options = {"skip_tokenizer_init": False, "tokenizer_path": str(tmp_path)}
    options |= {"grammar_backend": backend, "enable_deterministic_inference": True}
    kinds = [
        {"temperature": 0, "max_new_tokens": 48, "ignore_eos": True},
        {"temperature": 1, "max_new_tokens": 200, "regex": REGEX},
        {"temperature": 1, "max_new_tokens": 200, "json_schema": SCHEMA, "top_p": 0.9},
    ]
    prompts = [f"Prompt {index}" for index in range(39)]
    with open_engine(sized("qwen3"), **options) as engine:
        engine.generate(prompts[:3], kinds)  # Compiles them, so that the batch starts together.
        results = engine.generate(prompts, kinds * 13)
        alone = engine.generate(prompts[::3], kinds[0])
    assert [r["output_ids"] for r in results[::3]] == [r["output_ids"] for r in alone]
    assert all(re.fullmatch(REGEX, result["text"]) for result in results[1::3])
    for result in results[2::3]:
        items = json.loads(result["text"])
        assert len(items) == 3
        assert set(items) <= {"東京", 7}
