"""What models are built from.

A layer allocates its weights and declares them under their checkpoint names. A block is a run of
layers that a kernel provider may replace with fused code.
"""

from graftwork.layers.blocks import AttentionInput, Block, GatedProjection, ResidualProjection
from graftwork.layers.experts import MixtureOfExperts
from graftwork.layers.parts import Embedding, Linear, LogitsHead, RMSNorm, Rotary

__all__ = [
    "AttentionInput",
    "Block",
    "Embedding",
    "GatedProjection",
    "Linear",
    "LogitsHead",
    "MixtureOfExperts",
    "RMSNorm",
    "ResidualProjection",
    "Rotary",
]
