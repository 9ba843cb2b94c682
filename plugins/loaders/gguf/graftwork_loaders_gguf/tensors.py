"""Gives a file's tensors the names and layouts that they had before llama.cpp's converter."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graftwork.api import StoredTensor
from graftwork_loaders_gguf.reader import File, RawTensor
from graftwork_loaders_gguf.rope import ROPE_TENSORS

if TYPE_CHECKING:
    from torch import Tensor

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_BY_MODEL_TYPE = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
        "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    },
    "qwen3_moe": {
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps": "mlp.experts.{}.gate_proj",
        "ffn_up_exps": "mlp.experts.{}.up_proj",
        "ffn_down_exps": "mlp.experts.{}.down_proj",
    },
}
_INTERLEAVED = ("llama", "mixtral", "granite")
_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


@dataclass(frozen=True)
class Restored:
    raw: RawTensor
    interleaved_heads: int = 0
    """In so many heads, the converter has made neighbours of the rows that RoPE pairs."""
    added: float = 0.0
    """What the converter has added to every value."""

    @property
    def stored(self) -> StoredTensor:
        """A quantized row is the bytes of its blocks."""
        (*rows, inputs), kind = self.raw.shape, self.raw.type
        if self.raw.is_quantized:
            inputs = inputs // kind.block_weights * kind.block_bytes
        return StoredTensor((*rows, inputs), kind.name)

    def read(self) -> Tensor:
        import torch

        raw, heads = self.raw, self.interleaved_heads
        dtype = torch.uint8 if raw.is_quantized else getattr(torch, raw.type.name)
        tensor = torch.frombuffer(raw.data, dtype=dtype).view(self.stored.shape)
        if heads and len(tensor) % (2 * heads) == 0:  # Core reports any other shape.
            tensor = tensor.view(heads, -1, 2, *tensor.shape[1:]).transpose(1, 2).flatten(0, 2)
        return tensor.float() - self.added if self.added else tensor


def restore(file: File, values: Mapping[str, Any]) -> Iterator[tuple[str, Restored]]:
    """A tensor that is not known keeps its name, by which core reports it."""
    model_type = values["model_type"]
    in_layer = _IN_LAYER | _BY_MODEL_TYPE.get(model_type, {})
    for name, raw in file.tensors.items():
        if name in ROPE_TENSORS:
            continue
        layer, part, suffix = match.groups() if (match := _NAME.fullmatch(name)) else ("", "", "")
        if not (own := (in_layer if layer else _OUTSIDE).get(part)):
            yield name, Restored(raw)
            continue
        name = f"model.layers.{layer}.{own}.{suffix}" if layer else f"{own}.{suffix}"
        if "{}" in name and len(raw.shape) == 3:
            yield from ((name.format(i), Restored(one)) for i, one in enumerate(_experts(raw)))
        elif model_type in _INTERLEAVED and part in _HEADS:
            yield name, Restored(raw, interleaved_heads=values[_HEADS[part]])
        else:
            is_shifted = model_type.startswith("gemma") and part.endswith("norm")
            yield name, Restored(raw, added=float(is_shifted))


def _experts(stack: RawTensor) -> Iterator[RawTensor]:
    size = len(stack.data) // stack.shape[0]
    for start in range(0, len(stack.data), size):
        yield RawTensor(stack.type, stack.shape[1:], stack.data[start : start + size])
