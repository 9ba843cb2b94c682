"""Prompts of vectors that no token has, and a check of the engine's answers to them."""

import copy

import torch

from tests.support.reference import LOGPROBS, TOLERANCE


def vectors_for(reference, length, seed=0):
    width = reference.model.get_input_embeddings().weight.shape[1]
    return torch.randn(length, width, generator=torch.Generator().manual_seed(seed)) * 0.2


def check_embeds(engine, reference, prompts, new_tokens=5, tolerance=TOLERANCE):
    """Returns each `meta_info`. transformers gets the vectors as more rows of its embedding."""
    parameters = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    results = engine.generate(None, parameters, input_embeds=prompts, **LOGPROBS)
    for vectors, result in zip(prompts, results, strict=True):
        extended = copy.deepcopy(reference)
        table = extended.model.get_input_embeddings()
        first = len(table.weight)
        table.weight = torch.nn.Parameter(torch.cat([table.weight, vectors.to(table.weight)]))
        ids = list(range(first, first + len(vectors)))
        extended.assert_matches(ids, result, tolerance=tolerance)
    return [result["meta_info"] for result in results]
