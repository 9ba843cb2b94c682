"""A file with Q4_K_M's mix of types, written without the `gguf` library."""

import shutil
import struct

import torch

from graftwork.api import Matrix, QuantizationContext, StoredTensor
from graftwork_loaders_gguf.quantization import GGUFQuantization
from graftwork_loaders_gguf.reader import TYPES
from tests.gpu.checkpoints import SIZED
from tests.gpu.test_engine import TOLERANCE, open_engine
from tests.support.checkpoints import edit_weights
from tests.support.parity import branching_prompts, check_greedy
from tests.support.reference import Reference

F32, Q8_0, Q4_K, Q6_K = 0, 8, 12, 14
# Where a block's scales are, and the values that give random codes a deviation of one.
SCALES = {Q8_0: (0, [1 / 74]), Q4_K: (0, [1 / 258, 7.5 / 258]), Q6_K: (208, [1 / 1367])}
TENSORS = {
    "embed_tokens": ("token_embd", Q6_K),
    "norm": ("output_norm", F32),
    "input_layernorm": ("attn_norm", F32),
    "post_attention_layernorm": ("ffn_norm", F32),
    "q_norm": ("attn_q_norm", F32),
    "k_norm": ("attn_k_norm", F32),
    "q_proj": ("attn_q", Q4_K),
    "k_proj": ("attn_k", Q4_K),
    "v_proj": ("attn_v", Q6_K),
    "o_proj": ("attn_output", Q8_0),
    "gate_proj": ("ffn_gate", Q4_K),
    "up_proj": ("ffn_up", Q4_K),
    "down_proj": ("ffn_down", Q6_K),
}
KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
}


def random_blocks(shape, type_id, generator):
    """The bytes, and the weights that they mean. The CPU's tests check that reading."""
    kind, (at, scales) = TYPES[type_id], SCALES[type_id]
    size = shape.numel() // kind.block_weights, kind.block_bytes
    blocks = torch.randint(256, size, dtype=torch.uint8, generator=generator)
    halves = (torch.tensor(scales) * shape[1] ** -0.5).half().view(torch.uint8)
    blocks[:, at : at + len(halves)] = halves
    data = blocks.view(shape[0], -1)
    context = QuantizationContext(
        device=data.device,
        dtype=torch.float32,
        settings={"quant_method": "gguf"},
        stored={"w": StoredTensor(tuple(data.shape), kind.name)},
    )
    recipe = GGUFQuantization(context).recipe(Matrix(name="w", shape=tuple(shape)))
    return data, recipe.convert(data).unpack()


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def write_qwen3(file, weights):
    """Returns the weights that the file holds in place of `weights`."""
    generator, head, body, plain = torch.Generator().manual_seed(0), bytearray(), bytearray(), {}
    head += b"GGUF" + struct.pack("<IQQ", 3, len(weights), len(KEYS) + 2)
    head += text("general.architecture") + struct.pack("<I", 8) + text("qwen3")
    head += text("qwen3.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-6)
    for key, name in KEYS.items():
        head += text(f"qwen3.{key}") + struct.pack("<II", 4, SIZED["qwen3"][name])
    for name, weight in weights.items():
        own, type_id = TENSORS[name.split(".")[-2]]
        layer = f"blk.{name.split('.')[2]}." if ".layers." in name else ""
        data = plain[name] = weight.float()
        if type_id != F32:
            data, plain[name] = random_blocks(weight.shape, type_id, generator)
        entry = weight.dim(), *weight.shape[::-1], type_id, len(body)
        head += text(f"{layer}{own}.weight") + struct.pack(f"<I{weight.dim()}QIQ", *entry)
        body += data.numpy().tobytes() + bytes(-data.nbytes % 32)
    file.write_bytes(head + bytes(-len(head) % 32) + body)
    return plain


def test_k_quants_match_their_unpacked_weights(sized, tmp_path):
    plain, file = shutil.copytree(sized("qwen3"), tmp_path / "plain"), tmp_path / "model.gguf"
    edit_weights(plain, lambda weights: write_qwen3(file, weights))
    reference = Reference(plain, device="cuda")
    with open_engine(str(file)) as engine:
        assert engine.get_server_info()["quantization"] == "gguf"
        check_greedy(engine, reference, branching_prompts(), 12, tolerance=TOLERANCE)
