"""The built-in logit processors under SGLang's names, for `custom_logit_processor`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graftwork.api import CustomLogitProcessor, LogitRequest
from graftwork_sampling_torch import rules

_Params = list[dict[str, Any] | None] | None


class DisallowedTokensLogitsProcessor(CustomLogitProcessor):
    def __call__(self, logits: Tensor, custom_param_list: _Params = None) -> Tensor:
        for row, request in zip(logits, _requests(logits, custom_param_list), strict=True):
            rules.ban_tokens(row, request, lambda ids: torch.from_numpy(ids).to(logits.device))
        return logits


class ThinkingBudgetLogitProcessor(CustomLogitProcessor):
    """A subclass gives its model's three ids."""

    THINKING_START_TOKEN_ID: int
    THINKING_END_TOKEN_ID: int
    NEW_LINE_TOKEN_ID: int

    def __call__(self, logits: Tensor, custom_param_list: _Params = None) -> Tensor:
        markers = rules.Markers(
            self.THINKING_START_TOKEN_ID, self.THINKING_END_TOKEN_ID, self.NEW_LINE_TOKEN_ID
        )
        for row, request in zip(logits, _requests(logits, custom_param_list), strict=True):
            rules.limit_thinking(row, request, markers)
        return logits


class Qwen3ThinkingBudgetLogitProcessor(ThinkingBudgetLogitProcessor):
    THINKING_START_TOKEN_ID, THINKING_END_TOKEN_ID, NEW_LINE_TOKEN_ID = rules.QWEN3


class DeepSeekR1ThinkingBudgetLogitProcessor(ThinkingBudgetLogitProcessor):
    THINKING_START_TOKEN_ID, THINKING_END_TOKEN_ID, NEW_LINE_TOKEN_ID = rules.DEEPSEEK_R1


def _requests(logits: Tensor, all_params: _Params) -> Iterator[LogitRequest]:
    for params in all_params or [None] * len(logits):
        bare = LogitRequest(origin_input_ids=[], output_ids=[], custom_params=params)
        yield (params or {}).get("__req__", bare)
