"""Checks answers that may be held to a grammar, of which the reference needs no library."""

from dataclasses import dataclass

import torch

from tests.support.checkpoints import EOS_ID
from tests.support.reference import TOLERANCE, assert_greedy


@dataclass(frozen=True)
class Alternation:
    """Characters from two ranges in turn, so that a mask that is a token behind shows."""

    repeats: int
    ranges: tuple[str, str] = (" o", "0~")

    @property
    def regex(self):
        classes = "".join(rf"[\x{ord(low):x}-\x{ord(high):x}]" for low, high in self.ranges)
        return f"({classes}){{{self.repeats}}}"

    def mask(self, logits):
        """Row `i` is for the answer's token `i`."""
        allowed = torch.zeros_like(logits, dtype=torch.bool)
        for start, (low, high) in enumerate(self.ranges):
            allowed[start : 2 * self.repeats : 2, ord(low) : ord(high) + 1] = True
        allowed[2 * self.repeats :, EOS_ID] = True
        return logits.masked_fill(~allowed, -torch.inf)


def assert_answers(reference, prompt, result, *, grammar=None, greedy=True):
    """`result` must have the logprobs of its output."""
    output = result["output_ids"]
    logits = reference.logits([*prompt, *output[:-1]])[len(prompt) - 1 :]
    logprobs = (grammar.mask(logits) if grammar else logits).log_softmax(-1)
    if greedy:
        assert_greedy(output, logprobs)
    scores, ids, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
    assert list(ids) == output
    expected = logprobs[range(len(output)), output]
    torch.testing.assert_close(torch.tensor(scores), expected, atol=TOLERANCE, rtol=0)


def answers(reference, prompt, result, **keywords):
    try:
        assert_answers(reference, prompt, result, **keywords)
    except AssertionError:
        return False
    return True
