"""What the vision towers share."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import ModelContext
from graftwork.layers import Linear
from graftwork_models_vision.settings import PixelSettings


class PixelScaling:
    """From bytes, whose last dimension is the colour, to what the tower was trained on."""

    def __init__(self, context: ModelContext, settings: PixelSettings) -> None:
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
        self._factor = settings.rescale_factor if settings.do_rescale else 1.0
        self._mean = torch.tensor(mean, dtype=torch.float32, device=context.device)
        self._std = torch.tensor(std, dtype=torch.float32, device=context.device)
        self._dtype = context.dtype

    def __call__(self, pixels: Tensor) -> Tensor:
        return pixels.float().mul_(self._factor).sub_(self._mean).div_(self._std).to(self._dtype)


def tower_context(context: ModelContext, *prefixes: str) -> ModelContext:
    """Each rank of the first stage holds the whole tower. Other ranks build a hollow one."""
    if context.stage.is_first:
        return context
    context.elsewhere.update(prefixes)
    return ModelContext(
        config=context.config,
        context_length=context.context_length,
        device=torch.device("meta"),
        dtype=context.dtype,
        kernels=context.kernels,
    )


def projection(
    context: ModelContext, inputs: int, outputs: Mapping[str, int], *, bias: bool = True
) -> Linear:
    """Never packed: a tower is small, and its many tokens at once gain nothing by it."""
    return Linear(context, inputs, outputs, bias=bias, plain=True)


def attend_within(length: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention in each run of `length` tokens: `[tokens, heads, dim]` to `[tokens, width]`."""
    q, k, v = (x.reshape(-1, length, *x.shape[1:]).transpose(1, 2) for x in (queries, keys, values))
    attended = functional.scaled_dot_product_attention(q, k, v)
    return attended.transpose(1, 2).reshape(len(queries), -1)
