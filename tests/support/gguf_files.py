"""Tiny GGUF files, written by the `gguf` library in the way of llama.cpp's converter."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import (
    BOS,
    BOS_ID,
    CHAT_TEMPLATE,
    EOS,
    EOS_ID,
    TURN_START,
    VOCAB_SIZE,
    edit_weights,
)

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}


def byte_vocabulary():
    """The metadata of the tokenizer in `tests.support.checkpoints`."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = [letter for _, letter in sorted(bytes_to_unicode().items())]
    padding = [f"[PAD{index}]" for index in range(259, VOCAB_SIZE)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*letters, BOS, EOS, TURN_START, *padding],
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 3 + [5] * len(padding),
        "tokenizer.ggml.bos_token_id": BOS_ID,
        "tokenizer.ggml.eos_token_id": EOS_ID,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def write_gguf(path, metadata, tensors=(), **writer_options):
    """`tensors` maps names to arrays, or to pairs of an array and the type to pack it as."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **writer_options)
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in dict(tensors).items():
        array, kind = value if isinstance(value, tuple) else (value, Type.F32)
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(array), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def convert(checkpoint, type_of=lambda name: Type.F32):
    """The metadata and tensors of a checkpoint. `type_of` takes a matrix's name in it."""
    config = json.loads(Path(checkpoint, "config.json").read_bytes())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    metadata = {f"{architecture}.{key}": config.get(name) for key, name in KEYS.items()}
    rope = config["rope_parameters"]
    metadata[f"{architecture}.rope.freq_base"] = rope.get("full_attention", rope)["rope_theta"]
    [member] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(member, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors, weights = {}, load_file(Path(checkpoint, "model.safetensors"))
    for name, tensor in weights.items():
        kind = type_of(name) if tensor.dim() == 2 else Type.F32
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        if "gemma" in architecture and name.endswith("norm.weight"):
            tensor = tensor + 1
        if ".experts." in name:
            before, _, after = name.partition(".experts.")
            after, experts = after.partition(".")[2], range(config["num_local_experts"])
            tensor = torch.stack([weights[f"{before}.experts.{i}.{after}"] for i in experts])
            name = f"{before[len('model.') :]}.experts.{after}"
            name = name.replace("block_sparse_moe", "feed_forward")
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor.numpy(), kind
    return {"general.architecture": architecture} | metadata | byte_vocabulary(), tensors


def write_rounded(checkpoint, path, type_of):
    """A copy whose matrices have been packed and unpacked by the `gguf` library."""

    def rounded(name, tensor):
        if tensor.dim() == 1:
            return tensor
        packed = gguf.quantize(tensor.numpy(), type_of(name))
        return torch.from_numpy(gguf.dequantize(packed, type_of(name)).astype(np.float32))

    shutil.copytree(checkpoint, path)
    edit_weights(path, lambda weights: {name: rounded(name, w) for name, w in weights.items()})
    return str(path)
