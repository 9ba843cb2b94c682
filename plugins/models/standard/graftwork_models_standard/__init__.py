"""Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Iterator

from graftwork.api import Capability, Provider, hookimpl


@hookimpl
def graftwork_models() -> Iterator[Provider]:
    yield _provider("Llama", "Llama, and models that share its layout")
    yield _provider("Mistral", "Mistral, with its sliding window")
    yield _provider("Qwen2", "Qwen2 and Qwen2.5")
    yield _provider("Qwen3", "The dense Qwen3 models")


def _provider(family: str, summary: str) -> Provider:
    return Provider(
        family.lower(),
        f"graftwork_models_standard.architectures:{family}",
        summary=summary,
        capabilities={Capability.DETERMINISTIC},
        handles=lambda architecture: architecture in (f"{family}ForCausalLM", f"{family}Model"),
    )
