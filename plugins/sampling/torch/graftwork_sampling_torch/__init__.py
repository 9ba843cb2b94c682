"""Token sampling and logit processors in plain PyTorch."""

from collections.abc import Iterator

from graftwork.api import Capability, Provider, hookimpl


@hookimpl
def graftwork_samplers() -> Iterator[Provider]:
    yield Provider(
        "torch",
        "graftwork_sampling_torch.sampler:TorchSampler",
        summary="Seeded sampling in plain PyTorch, on any device",
        aliases=("pytorch",),
        capabilities={Capability.RECORDABLE, Capability.DETERMINISTIC},
    )


@hookimpl
def graftwork_logit_processors() -> Iterator[Provider]:
    for name, target, summary in (
        ("disallowed_tokens", "DisallowedTokens", "Bans token_ids"),
        ("thinking_budget", "ThinkingBudget", "Ends thinking after thinking_budget tokens"),
        ("qwen3_thinking_budget", "Qwen3ThinkingBudget", "The same, with Qwen3's markers"),
        ("deepseek_r1_thinking_budget", "DeepSeekR1ThinkingBudget", "With DeepSeek-R1's markers"),
    ):
        yield Provider(name, f"graftwork_sampling_torch.processors:{target}", summary=summary)
