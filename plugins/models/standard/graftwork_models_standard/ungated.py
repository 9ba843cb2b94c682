"""Activations for feed-forward networks without a gate, under the names of `Kernels.gate`."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

UNGATED: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
