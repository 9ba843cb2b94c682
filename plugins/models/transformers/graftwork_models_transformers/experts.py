"""Hands expert layers of the usual form to the engine's kernels. Others keep their own loop."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation
from transformers.integrations.moe import _default_apply_gate

from graftwork.api import Experts, Kernels

_ACTIVATIONS: dict[type, str] = {nn.SiLU: "silu", SiLUActivation: "silu", GELUTanh: "gelu_tanh"}
_USUAL_FORM = {
    "has_gate": True,
    "is_concatenated": True,
    "has_bias": False,
    "is_transposed": False,
    "has_post_expert_norm": False,
}
"""What `use_experts_implementation` declares of a module, for any kernel to rely on."""


def usual_experts(model: nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if all(getattr(module, flag, None) is value for flag, value in _USUAL_FORM.items())
        and getattr(module._apply_gate, "__func__", None) is _default_apply_gate
        and type(getattr(module, "act_fn", None)) in _ACTIVATIONS
    ]


def run_on_kernels(module: Any, kernels: Kernels) -> None:
    """Call this once the module's weights have their memory."""
    experts = Experts(
        gate_up=module.gate_up_proj.data,
        down=module.down_proj.data,
        activation=_ACTIVATIONS[type(module.act_fn)],
    )

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ids, weights = top_k_index.to(torch.int32).contiguous(), top_k_weights.float().contiguous()
        x = hidden_states.to(kernels.context.dtype).contiguous()
        return kernels.experts(x, ids, weights, experts).to(hidden_states.dtype)

    module.forward = forward
