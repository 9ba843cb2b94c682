"""From logits to tokens: penalties, logit processors, the draw and its logprobs."""
