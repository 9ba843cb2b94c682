"""Puts the kernels into the layers, and into the blocks that stay partly fused."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import Batch, LoraContext
from graftwork.layers import AttentionInput, Block, Embedding, GatedProjection, ResidualProjection
from graftwork_kernels_triton.device import describe
from graftwork_kernels_triton.heads import finish_heads
from graftwork_kernels_triton.provider import TritonKernels
from graftwork_lora_torch.layered import LayerBackend
from graftwork_lora_torch.targets import Target
from graftwork_lora_triton.expand import expand, expand_and_gate
from graftwork_lora_triton.shrink import Shrinker
from graftwork_lora_triton.tiles import Tiler


class TritonLora(LayerBackend):
    def __init__(self, context: LoraContext) -> None:
        self._gpu = describe(context.platform.device)
        self._kernels = TritonKernels(context.model.context.kernels.context)
        super().__init__(context)
        self._tiler = Tiler(context.platform, self.slots.count, context.max_tokens)
        self._shrinker = Shrinker(self._gpu, self.slots)

    def group(self, slots: NDArray[np.int32]) -> None:
        self._tiler.write(slots)

    def add(self, targets: Sequence[Target], x: Tensor, out: Tensor) -> None:
        tiles, first = self._tiler.read(len(x)), targets[0]
        if isinstance(first.layer, Embedding):
            shrunk = self._shrinker.look_up(tiles, x, first.index, first.inputs)
        else:
            shrunk = self._shrinker.project(tiles, x, first.index, len(targets))
        widths = [target.outputs for target in targets]
        expand(self._gpu, self.slots, tiles, shrunk, first.index, widths, out)

    def adapted(self, block: Block) -> Callable[..., Tensor]:
        if fused := self._kernels.claim(block):
            if isinstance(block, AttentionInput):
                return partial(self._attention_input, block)
            if isinstance(block, GatedProjection) and _has_halves(block):
                return partial(self._gated_projection, block)
            if isinstance(block, ResidualProjection):
                return partial(self._residual_projection, block, fused)
        return block.run_by_ops

    def _attention_input(self, block: AttentionInput, hidden: Tensor, batch: Batch) -> Tensor:
        return finish_heads(self._gpu, block, block.qkv(block.norm(hidden)), batch)

    def _gated_projection(self, block: GatedProjection, hidden: Tensor) -> Tensor:
        x, targets = block.norm(hidden), self.targets.by_layer[block.gate_up]
        tiles, first = self._tiler.read(len(x)), targets[0].index
        shrunk = self._shrinker.project(tiles, x, first, len(targets))
        projected = block.gate_up.without_delta(x)
        return expand_and_gate(
            self._gpu, self.slots, tiles, shrunk, first, projected, block.activation
        )

    def _residual_projection(
        self, block: ResidualProjection, fused: Callable[..., Tensor], x: Tensor, hidden: Tensor
    ) -> Tensor:
        # First, so that both kernels can start early, behind others of Triton's.
        hidden = hidden.contiguous()
        self.add(self.targets.by_layer[block.linear], x, hidden)
        return fused(x, hidden)


def _has_halves(block: GatedProjection) -> bool:
    """One target for the gate and the up projection together, or one for each."""
    sizes = list(block.gate_up.sizes.values())
    return len(sizes) <= 2 and sizes[0] == sizes[-1]
