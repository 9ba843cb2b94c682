"""Granite, dense and with experts: Llama with four constant multipliers."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from graftwork.api import AttentionSpec, ModelContext, Routing
from graftwork.layers import Linear, MixtureOfExperts, RMSNorm, stack_experts
from graftwork_models_standard.architectures import LlamaConfig
from graftwork_models_standard.config import Count, Positive, check_top_k, parse
from graftwork_models_standard.decoder import Decoder


class GraniteConfig(LlamaConfig, kw_only=True, frozen=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def attention(self, window: int | None) -> AttentionSpec:
        return replace(super().attention(window), scale=self.attention_multiplier)


class GraniteMoeConfig(GraniteConfig, kw_only=True, frozen=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_top_k(self.num_experts_per_tok, self.num_local_experts)


Config = TypeVar("Config", bound=GraniteConfig)


class ScaledDecoder(Decoder[Config]):
    """Keeps the residual stream divided by `residual_multiplier`, so that Llama's blocks serve.

    Only norms read the stream, and they give the same results once their epsilon is scaled too.
    """

    def __init__(self, context: ModelContext, config: Config) -> None:
        super().__init__(context, config, config.extras)

    def embed(self, token_ids: Tensor) -> Tensor:
        scale = self.config.embedding_multiplier / self.config.residual_multiplier
        return self.embedding(token_ids).mul_(scale)

    def rms_norm(self, prefix: str, size: int) -> RMSNorm:
        eps = self.config.rms_norm_eps / self.config.residual_multiplier**2
        return RMSNorm(self.context, prefix, size, eps)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.head(hidden, out)
        out.div_(self.config.logits_scaling)


class Granite(ScaledDecoder[GraniteConfig]):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context, parse(context.config.values, GraniteConfig))


class GraniteMoe(ScaledDecoder[GraniteMoeConfig]):
    renames = {
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
        ".router.layer.": ".router.",
    }

    def __init__(self, context: ModelContext) -> None:
        super().__init__(context, parse(context.config.values, GraniteMoeConfig))

    def feed_forward(self, index: int, layer: str) -> Callable[[Tensor], Tensor]:
        context, config, prefix = self.context, self.config, f"{layer}.block_sparse_moe"
        shape = config.num_local_experts, config.hidden_size, config.intermediate_size
        return MixtureOfExperts(
            context,
            norm=self.feed_forward_norm(layer),
            router=Linear(context, config.hidden_size, {f"{prefix}.router": shape[0]}, plain=True),
            routing=Routing(top_k=config.num_experts_per_tok, renormalize=True),
            experts=stack_experts(context, f"{prefix}.experts", *shape, config.activation, None),
        ).run
