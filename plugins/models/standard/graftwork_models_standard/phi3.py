"""Phi-3, Phi-3.5 and Phi-4, which store their projections already stacked."""

from graftwork.api import AttentionSpec, ModelContext
from graftwork.layers import Share
from graftwork_models_standard.config import Count, DecoderConfig, Positive, parse
from graftwork_models_standard.decoder import Decoder, Extras


class Phi3Config(DecoderConfig, kw_only=True, frozen=True):
    may_rotate_partly = True
    rope_aliases = {"su": "longrope", "yarn": "longrope"}

    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    def windows(self) -> list[int | None]:
        return [self.sliding_window] * self.num_hidden_layers


class Phi3(Decoder[Phi3Config]):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context, parse(context.config.values, Phi3Config), Extras())

    def qkv_sizes(self, prefix: str, spec: AttentionSpec) -> dict[str, Share]:
        heads = self.heads
        return {f"{prefix}.qkv_proj": (heads.queries + heads.kv + heads.kv) * spec.head_dim}

    def gate_up_sizes(self, prefix: str, inner: Share) -> dict[str, Share]:
        return {f"{prefix}.gate_up_proj": inner + inner}
