"""The module path by which SGLang's clients import these classes, and pickle them."""

from graftwork import CustomLogitProcessor
from graftwork_sampling_torch.custom import (
    DeepSeekR1ThinkingBudgetLogitProcessor,
    DisallowedTokensLogitsProcessor,
    Qwen3ThinkingBudgetLogitProcessor,
    ThinkingBudgetLogitProcessor,
)

__all__ = [
    "CustomLogitProcessor",
    "DeepSeekR1ThinkingBudgetLogitProcessor",
    "DisallowedTokensLogitsProcessor",
    "Qwen3ThinkingBudgetLogitProcessor",
    "ThinkingBudgetLogitProcessor",
]
