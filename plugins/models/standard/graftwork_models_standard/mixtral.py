"""Mixtral: Mistral with a mixture of experts in every layer."""

from collections.abc import Callable

from torch import Tensor

from graftwork.api import ModelContext, Routing
from graftwork.layers import Linear, MixtureOfExperts, stack_experts
from graftwork_models_standard.architectures import MistralConfig
from graftwork_models_standard.config import Count, Positive, check_top_k, parse
from graftwork_models_standard.decoder import Decoder, Extras


class MixtralConfig(MistralConfig, kw_only=True, frozen=True):
    default_rope_theta = 1e6

    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_top_k(self.num_experts_per_tok, self.num_local_experts)


class Mixtral(Decoder[MixtralConfig]):
    renames = {".mlp.": ".block_sparse_moe."}

    def __init__(self, context: ModelContext) -> None:
        super().__init__(context, parse(context.config.values, MixtralConfig), Extras())

    def feed_forward(self, index: int, layer: str) -> Callable[[Tensor], Tensor]:
        context, config, prefix = self.context, self.config, f"{layer}.block_sparse_moe"
        shape = config.num_local_experts, config.hidden_size, config.intermediate_size
        names = "w1", "w3", "w2"
        return MixtureOfExperts(
            context,
            norm=self.feed_forward_norm(layer),
            router=Linear(context, config.hidden_size, {f"{prefix}.gate": shape[0]}, plain=True),
            routing=Routing(top_k=config.num_experts_per_tok, renormalize=True),
            experts=stack_experts(context, f"{prefix}.experts", *shape, config.activation, names),
        ).run
