"""The model architectures that are built from `graftwork.layers`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from graftwork.api import Capability, Provider, hookimpl, option


@dataclass(frozen=True)
class RecurrentOptions:
    """Qwen3-Next and Qwen3.5."""

    mamba_ssm_dtype: Literal["float32", "bfloat16", "float16"] = option(
        "float32", "The type in which a recurrent layer's state is kept between steps."
    )


_USUAL = (Capability.POOLING, Capability.QUANTIZATION)
_DECODER = (*_USUAL, Capability.ADAPTERS, Capability.SHARDING, Capability.STAGES)


@hookimpl
def graftwork_models() -> Iterator[Provider]:
    yield _provider("llama", "architectures:Llama", "Llama, and models that share its layout")
    yield _provider("mistral", "architectures:Mistral", "Mistral, with its sliding window")
    yield _provider("qwen2", "architectures:Qwen2", "Qwen2 and Qwen2.5")
    yield _provider("qwen3", "architectures:Qwen3", "The dense Qwen3 models")
    yield _provider("gemma2", "gemma:Gemma2", "Gemma 2")
    yield _provider(
        "gemma3",
        "gemma:Gemma3",
        "Gemma 3, for text alone",
        also=(
            "Gemma3TextModel",
            "Gemma3ForConditionalGeneration",
            "Gemma3TextForSequenceClassification",
        ),
    )
    yield _provider("phi3", "phi3:Phi3", "Phi-3, Phi-3.5 and Phi-4")
    yield _provider("gpt2", "gpt2:GPT2", "GPT-2", also=("GPT2LMHeadModel",), deterministic=False)
    yield _provider("granite", "granite:Granite", "The dense Granite models")
    yield _provider("granitemoe", "granite:GraniteMoe", "Granite with experts")
    yield _provider("mixtral", "mixtral:Mixtral", "Mixtral")
    yield _provider("qwen3_moe", "qwen3_moe:Qwen3Moe", "Qwen3 with experts")
    yield _provider("gpt_oss", "gpt_oss:GptOss", "gpt-oss")
    yield _provider("deepseek_v2", "deepseek:DeepseekV2", "DeepSeek V2", deterministic=False)
    yield _provider("deepseek_v3", "deepseek:DeepseekV3", "DeepSeek V3 and R1", deterministic=False)
    yield _hybrid("qwen3_next", "Qwen3Next", "Qwen3-Next")
    yield _hybrid("qwen3_5", "Qwen3_5", "The dense Qwen3.5 models, for text alone")
    yield _hybrid("qwen3_5_moe", "Qwen3_5Moe", "Qwen3.5 with experts, for text alone")
    yield _encoder("bert", "BERT, to embed, classify or rerank", "Bert")
    yield _encoder(
        "roberta", "RoBERTa and XLM-RoBERTa, to embed, classify or rerank", "Roberta", "XLMRoberta"
    )


@hookimpl
def graftwork_poolers() -> Iterator[Provider]:
    summary = "The modes, projections and head that the checkpoint asks for"
    yield Provider("standard", f"{__name__}.pooler:StandardPooler", summary=summary)


def _hybrid(name: str, family: str, summary: str) -> Provider:
    heads = ("ForConditionalGeneration", "TextModel", "TextForSequenceClassification")
    also = tuple(family + head for head in heads)
    provider = _provider(name, f"qwen3_next:{family}", summary, also=also, deterministic=False)
    return replace(provider, options=RecurrentOptions)


def _encoder(name: str, summary: str, *families: str) -> Provider:
    heads = ("Model", "ForMaskedLM", "ForSequenceClassification")
    architectures = {family + head for family in families for head in heads}
    return Provider(
        name,
        f"graftwork_models_standard.bert:{families[0]}",
        summary=summary,
        capabilities={*_USUAL, Capability.BIDIRECTIONAL},
        handles=lambda architecture: architecture in architectures,
    )


def _provider(
    name: str,
    target: str,
    summary: str,
    *,
    also: tuple[str, ...] = (),
    deterministic: bool = True,
) -> Provider:
    """The target's class is named as transformers names the family."""
    family = target.partition(":")[2]
    architectures = {f"{family}ForCausalLM", f"{family}Model", *also}
    architectures.add(f"{family}ForSequenceClassification")
    return Provider(
        name,
        f"graftwork_models_standard.{target}",
        summary=summary,
        capabilities={*_DECODER, Capability.DETERMINISTIC} if deterministic else {*_DECODER},
        handles=lambda architecture: architecture in architectures,
    )
