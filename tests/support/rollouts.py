"""A trainer's loop beside an engine, for any platform.

```python
run_trainer_loop(path, tolerance=0.1, device="cuda", dtype="bfloat16")
```
"""

import pytest
import torch

from graftwork import Engine
from graftwork.api import OverloadedError
from tests.support.reference import TOLERANCE, Reference

NUM_ROUNDS = 5
BUCKET_SIZE = 8
# The same in every round, and several pages long, so that stale KV would be found in the cache.
PROMPTS = [[*range(10, 50), last] for last in (3, 4, 5)]
SAMPLING = {"temperature": 1, "max_new_tokens": 6, "ignore_eos": True}


def buckets(model):
    tensors = list(model.state_dict().items())
    return [tensors[i : i + BUCKET_SIZE] for i in range(0, len(tensors), BUCKET_SIZE)]


def run_trainer_loop(
    path, *, tolerance=TOLERANCE, after_resuming=None, learning_rate=0.02, **keywords
):
    """Start from random weights. Each round's logprobs must be the trainer's, not the last round's.

    `after_resuming(engine)` is called before each round's requests.
    """
    trainer = Reference(path)
    optimizer = torch.optim.Adam(trainer.model.parameters(), lr=learning_rate)
    options = {"load_format": "dummy", "enable_memory_saver": True, "skip_tokenizer_init": True}
    with Engine(model_path=str(path), **options | keywords) as engine:
        for number in range(NUM_ROUNDS):
            engine.release_memory_occupation()
            engine.resume_memory_occupation(["weights"])
            for bucket in buckets(trainer.model):
                success, message = engine.update_weights_from_tensor(
                    bucket, weight_version=str(number)
                )
                assert success, message
            with pytest.raises(OverloadedError, match="kv_cache is released"):
                engine.generate(None, SAMPLING, PROMPTS[0])
            engine.resume_memory_occupation(["kv_cache"])
            if after_resuming:
                after_resuming(engine)
            results = engine.generate(None, SAMPLING, PROMPTS, return_logprob=True)
            for prompt, result in zip(PROMPTS, results, strict=True):
                assert result["meta_info"]["weight_version"] == str(number)
                trainer.assert_matches(prompt, result, tolerance=tolerance, greedy=False)
            _reinforce(trainer.model, optimizer, results)
            with pytest.raises(AssertionError, match="output logprob"):
                trainer.assert_matches(PROMPTS[0], results[0], tolerance=tolerance, greedy=False)


def _reinforce(model, optimizer, results):
    ids = torch.tensor([p + r["output_ids"] for p, r in zip(PROMPTS, results, strict=True)])
    labels = ids.clone()
    labels[:, : len(PROMPTS[0])] = -100
    optimizer.zero_grad()
    model(ids, labels=labels, use_cache=False).loss.backward()
    optimizer.step()
