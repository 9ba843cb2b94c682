"""Qwen2.5-VL's vision tower. A cell is the square of patches that becomes one token."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from graftwork.api import ImageEncoder, ModelContext
from graftwork.layers import RMSNorm, parameter
from graftwork_models_vision.configs import QwenTowerConfig
from graftwork_models_vision.settings import PatchSettings, read_settings
from graftwork_models_vision.towers import PixelScaling, attend_within, projection

PREFIX = "visual"
_EPS = 1e-6


class _Windows(NamedTuple):
    """A run of patches that is made of windows of one length."""

    num_patches: int
    length: int


class QwenTower(ImageEncoder):
    num_axes = 3

    def __init__(self, context: ModelContext, config: QwenTowerConfig) -> None:
        settings = read_settings(context.config, PatchSettings)
        size, patch, cell = config.hidden_size, config.patch_size, config.cell_size
        self.width = config.out_hidden_size
        max_cells = min(max(settings.areas[1] // cell**2, 1), context.context_length)
        across = int(max_cells**0.5)
        self.largest_shape = (-(-max_cells // across) * cell, across * cell, 3)
        self._config = config
        self._kernels = context.kernels
        self._scaling = PixelScaling(context, settings)
        shape = (size, 3, config.temporal_patch_size, patch, patch)
        self._filters = parameter(context, f"{PREFIX}.patch_embed.proj.weight", *shape)
        half = size // config.num_heads // 2
        exponents = torch.arange(0, half, 2, dtype=torch.float32) / half
        self._frequencies = torch.pow(config.rope_theta, exponents).reciprocal().to(context.device)
        self._blocks = [_Block(context, config, index) for index in range(config.depth)]
        merger, merged = f"{PREFIX}.merger", size * config.spatial_merge_size**2
        self._norm = RMSNorm(context, f"{merger}.ln_q", size, _EPS)
        self._up = projection(context, merged, {f"{merger}.mlp.0": merged})
        self._down = projection(context, merged, {f"{merger}.mlp.2": self.width})

    def coordinates(self, shape: Sequence[int]) -> NDArray[np.int64]:
        cell = self._config.cell_size
        return np.indices((1, shape[0] // cell, shape[1] // cell), np.int64).reshape(3, -1)

    def encode(self, pixels: Tensor) -> Tensor:
        config, device = self._config, pixels.device
        rows, columns = (side // config.cell_size for side in pixels.shape[:2])
        order, windows = self._by_window(rows, columns, device)
        hidden = self._embed(pixels, rows, columns, order)
        table = self._rotary_table(columns, order)
        positions = torch.arange(len(hidden), dtype=torch.int32, device=device)
        whole = [_Windows(len(hidden), len(hidden))]
        for index, block in enumerate(self._blocks):
            is_full = index in config.fullatt_block_indexes
            hidden = block(hidden, positions, table, whole if is_full else windows)
        cells = self._down(functional.gelu(self._up(self._norm(hidden).view(len(order), -1))))
        return torch.empty_like(cells).index_copy_(0, order, cells)

    def _by_window(
        self, rows: int, columns: int, device: torch.device
    ) -> tuple[Tensor, list[_Windows]]:
        """An order of the cells, window by window, in which windows of equal shape are adjacent.

        There are four shapes at most, as only the last row and column of windows can be short.
        """
        side = self._config.window_size // self._config.cell_size
        patches = self._config.spatial_merge_size**2
        cells = torch.arange(rows * columns, device=device).view(rows, columns)
        orders, windows = [], []
        for (vertical, height), (horizontal, width) in product(
            _cut(rows, side), _cut(columns, side)
        ):
            part = cells[vertical, horizontal]
            split = part.reshape(len(part) // height, height, -1, width)
            orders.append(split.transpose(1, 2).flatten())
            windows.append(_Windows(part.numel() * patches, height * width * patches))
        return torch.cat(orders), windows

    def _embed(self, pixels: Tensor, rows: int, columns: int, order: Tensor) -> Tensor:
        merge, patch = self._config.spatial_merge_size, self._config.patch_size
        grid = self._scaling(pixels).view(rows, merge, patch, columns, merge, patch, 3)
        cells = grid.permute(0, 3, 1, 4, 6, 2, 5).reshape(rows * columns, -1)
        # A still image is a clip whose frames are all the same.
        frames = cells.index_select(0, order).view(-1, 3, 1, patch**2)
        clips = frames.expand(-1, -1, self._config.temporal_patch_size, -1).flatten(1)
        return self._kernels.linear(clips, self._filters.flatten(1), None)

    def _rotary_table(self, columns: int, order: Tensor) -> Tensor:
        """For each patch: half of the pairs turn with its row, and half with its column."""
        merge = self._config.spatial_merge_size
        within = torch.arange(merge**2, device=order.device)
        row = (order // columns * merge)[:, None] + within // merge
        column = (order % columns * merge)[:, None] + within % merge
        angles = (torch.stack([row, column], -1).view(-1, 2, 1) * self._frequencies).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], -1)


class _Block:
    def __init__(self, context: ModelContext, config: QwenTowerConfig, index: int) -> None:
        prefix = f"{PREFIX}.blocks.{index}"
        size, inner = config.hidden_size, config.intermediate_size
        self._config = config
        self._kernels = context.kernels
        self._first_norm = RMSNorm(context, f"{prefix}.norm1", size, _EPS)
        self._qkv = projection(context, size, {f"{prefix}.attn.qkv": 3 * size})
        self._output = projection(context, size, {f"{prefix}.attn.proj": size})
        self._second_norm = RMSNorm(context, f"{prefix}.norm2", size, _EPS)
        gate_up = {f"{prefix}.mlp.gate_proj": inner, f"{prefix}.mlp.up_proj": inner}
        self._gate_up = projection(context, size, gate_up)
        self._down = projection(context, inner, {f"{prefix}.mlp.down_proj": size})

    def __call__(
        self, hidden: Tensor, positions: Tensor, table: Tensor, windows: Sequence[_Windows]
    ) -> Tensor:
        qkv = self._qkv(self._first_norm(hidden)).view(len(hidden), 3, self._config.num_heads, -1)
        queries, keys = (self._kernels.rotate(qkv[:, index], positions, table) for index in (0, 1))
        sizes = [run.num_patches for run in windows]
        parts = [x.split_with_sizes(sizes) for x in (queries, keys, qkv[:, 2])]
        attended = [attend_within(run.length, *x) for run, *x in zip(windows, *parts, strict=True)]
        hidden.add_(self._output(torch.cat(attended)))
        gate_up = self._gate_up(self._second_norm(hidden))
        return hidden.add_(self._down(self._kernels.gate(gate_up, self._config.activation)))


def _cut(length: int, side: int) -> list[tuple[slice, int]]:
    """The part of an axis that whole windows cover and the rest, each with its windows' side."""
    whole = length - length % side
    parts = [(slice(0, whole), side), (slice(whole, length), length - whole)]
    return [(part, size) for part, size in parts if part.stop > part.start]
