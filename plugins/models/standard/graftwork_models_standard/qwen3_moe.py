"""Qwen3 with a mixture of experts in some or all of its layers."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
from torch import Tensor

from graftwork.api import ModelContext, Routing
from graftwork.layers import Linear, MixtureOfExperts, stack_experts
from graftwork_models_standard.config import Count, DecoderConfig, check_top_k, parse
from graftwork_models_standard.decoder import Decoder, Extras


class Qwen3MoeConfig(DecoderConfig, kw_only=True, frozen=True):
    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    num_experts: Annotated[int, msgspec.Meta(ge=0)] = 128
    num_local_experts: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """The name under which transformers saves `num_experts`."""
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.experts:
            check_top_k(self.num_experts_per_tok, self.experts)

    @property
    def experts(self) -> int:
        return self.num_experts if self.num_local_experts is None else self.num_local_experts

    def is_dense(self, index: int) -> bool:
        between_steps = (index + 1) % self.decoder_sparse_step != 0
        return not self.experts or between_steps or index in (self.mlp_only_layers or ())

    def windows(self) -> list[int | None]:
        return [self.sliding_window if self.use_sliding_window else None] * self.num_hidden_layers


Config = TypeVar("Config", bound=Qwen3MoeConfig)


class QwenWithExperts(Decoder[Config]):
    def feed_forward(self, index: int, layer: str) -> Callable[[Tensor], Tensor]:
        if self.config.is_dense(index):
            return super().feed_forward(index, layer)
        return self.routed_experts(layer).run

    def routed_experts(self, layer: str) -> MixtureOfExperts:
        context, config = self.context, self.config
        shape = config.experts, config.hidden_size, config.moe_intermediate_size
        return MixtureOfExperts(
            context,
            norm=self.feed_forward_norm(layer),
            router=Linear(
                context, config.hidden_size, {f"{layer}.mlp.gate": config.experts}, plain=True
            ),
            routing=Routing(top_k=config.num_experts_per_tok, renormalize=config.norm_topk_prob),
            experts=stack_experts(context, f"{layer}.mlp.experts", *shape, config.activation),
        )


class Qwen3Moe(QwenWithExperts[Qwen3MoeConfig]):
    def __init__(self, context: ModelContext) -> None:
        config = parse(context.config.values, Qwen3MoeConfig)
        bias = config.attention_bias
        super().__init__(context, config, Extras(qkv_bias=bias, output_bias=bias, head_norms=True))
