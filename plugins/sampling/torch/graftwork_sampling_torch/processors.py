"""The built-in logit processors, as providers that a request names."""

from typing import ClassVar

from torch import Tensor

from graftwork.api import LogitBatch, LogitProcessor
from graftwork_sampling_torch import rules


class DisallowedTokens(LogitProcessor):
    def process(self, batch: LogitBatch) -> Tensor:
        for logits, request in zip(batch.logits, batch.requests, strict=True):
            rules.ban_tokens(logits, request, self.context.platform.upload)
        return batch.logits


class ThinkingBudget(LogitProcessor):
    markers: ClassVar[rules.Markers | None] = None
    """None takes them from each request's `thinking_token_ids`."""

    def process(self, batch: LogitBatch) -> Tensor:
        for logits, request in zip(batch.logits, batch.requests, strict=True):
            rules.limit_thinking(logits, request, self.markers)
        return batch.logits


class Qwen3ThinkingBudget(ThinkingBudget):
    markers = rules.QWEN3


class DeepSeekR1ThinkingBudget(ThinkingBudget):
    markers = rules.DEEPSEEK_R1
