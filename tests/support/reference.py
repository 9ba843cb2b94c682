"""Compares the engine's results with transformers.

The reference is teacher-forced: it scores the tokens that the engine chose, so that one near tie in
low precision doesn't make all that follows incomparable.
"""

import torch
from transformers import AutoModelForCausalLM, DynamicCache

TOLERANCE = 2e-3
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 3}
"""Keywords for `generate` that give `assert_matches` everything to check on the output."""


class Reference:
    def __init__(self, path, *, dtype=torch.float32, device="cpu"):
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(device).eval()
        if getattr(self.model.config, "attn_logit_softcapping", None):
            # Earlier releases default to an attention that leaves the cap out.
            self.model.set_attn_implementation("eager")

    @torch.no_grad()
    def logits(self, token_ids):
        """Float32 `[tokens, vocab]` on the CPU. Row `i` predicts token `i + 1`."""
        batch = torch.tensor([token_ids], device=self.model.device)
        return self.model(batch, use_cache=False).logits[0].float().cpu()

    def assert_matches(self, prompt, result, *, tolerance=TOLERANCE, greedy=True):
        """Check one result of `generate` for the ids `prompt`, and all the logprobs that it has.

        A greedy token must be the reference's, or within `tolerance` of it.
        """
        output, meta = result["output_ids"], result["meta_info"]
        assert output, "The engine generated nothing to compare."
        token_ids = [*prompt, *output]
        logprobs = self.logits(token_ids[:-1]).log_softmax(-1)
        for_output = logprobs[len(prompt) - 1 :]
        if greedy:
            assert_greedy(output, for_output, tolerance)
        if "output_token_logprobs" in meta:
            _assert_scores(meta, "output", output, for_output, tolerance)
        # The first entry of the input's has no logprob.
        if (count := len(meta.get("input_token_logprobs") or ()) - 1) > 0:
            for_input = logprobs[len(prompt) - 1 - count : len(prompt) - 1]
            _assert_scores(meta, "input", prompt[-count:], for_input, tolerance, skip=1)


class NarrowKVReference(Reference):
    """Attends to keys and values that have been through `kv_dtype`, saturating."""

    def __init__(self, path, kv_dtype, **keywords):
        super().__init__(path, **keywords)
        self._kv_dtype = kv_dtype

    @torch.no_grad()
    def logits(self, token_ids):
        limit, cache = torch.finfo(self._kv_dtype).max, DynamicCache()
        cache.update = lambda keys, values, *_, **__: tuple(
            x.clamp(-limit, limit).to(self._kv_dtype).to(x.dtype) for x in (keys, values)
        )
        batch = torch.tensor([token_ids], device=self.model.device)
        # By position, as releases differ in its name.
        return self.model(batch, None, None, cache).logits[0].float().cpu()


def assert_greedy(token_ids, scores, tolerance=TOLERANCE):
    """Each token has the best score in its row, or one within `tolerance` of the best."""
    for index, (token_id, row) in enumerate(zip(token_ids, scores, strict=True)):
        gap = float(row.max() - row[token_id])
        assert gap <= tolerance, f"Token {index} is {token_id}, {gap} below {int(row.argmax())}."


def _assert_scores(meta, side, token_ids, logprobs, tolerance, skip=0):
    entries = meta[f"{side}_token_logprobs"][skip:]
    assert [entry[1] for entry in entries] == token_ids, f"The {side} logprobs are of other ids."
    for index, (entry, row) in enumerate(zip(entries, logprobs, strict=True)):
        _assert_near(entry[0], row[entry[1]], tolerance, f"{side} logprob {index}")
    if tops := meta.get(f"{side}_top_logprobs"):
        for index, (top, row) in enumerate(zip(tops[skip:], logprobs, strict=True)):
            _assert_top(top, row, tolerance, f"{side} top logprobs {index}")


def _assert_top(entries, logprobs, tolerance, what):
    assert len({entry[1] for entry in entries}) == len(entries) > 0, f"{what}: {entries}"
    for entry, ranked in zip(entries, logprobs.topk(len(entries)).values, strict=True):
        _assert_near(entry[0], logprobs[entry[1]], tolerance, f"{what}, id {entry[1]}")
        _assert_near(entry[0], ranked, tolerance, f"{what}, by rank")


def _assert_near(actual, expected, tolerance, what):
    assert abs(actual - float(expected)) <= tolerance, f"{what}: {actual}, not {float(expected)}."
