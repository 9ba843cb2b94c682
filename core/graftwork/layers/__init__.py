"""What models are built from.

A layer allocates its weights and declares them under their checkpoint names. A block is a run of
layers that a kernel provider may replace with fused code.
"""

from graftwork.layers.blocks import (
    AttentionInput,
    Block,
    GatedProjection,
    NormedResidualProjection,
    ResidualProjection,
)
from graftwork.layers.experts import MixtureOfExperts, stack_experts
from graftwork.layers.latent import LatentAttention
from graftwork.layers.parts import (
    Embedding,
    LayerNorm,
    Linear,
    LogitsHead,
    RMSNorm,
    Rotary,
    parameter,
)
from graftwork.layers.pool import store_in_pool
from graftwork.layers.shares import Heads, Share, split, split_experts, split_heads, split_layers

__all__ = [
    "AttentionInput",
    "Block",
    "Embedding",
    "GatedProjection",
    "Heads",
    "LatentAttention",
    "LayerNorm",
    "Linear",
    "LogitsHead",
    "MixtureOfExperts",
    "NormedResidualProjection",
    "RMSNorm",
    "ResidualProjection",
    "Rotary",
    "Share",
    "parameter",
    "split",
    "split_experts",
    "split_heads",
    "split_layers",
    "stack_experts",
    "store_in_pool",
]
