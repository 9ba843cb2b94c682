"""Random checkpoints that are wide enough to span several tiles of each kernel."""

import copy

VOCAB_SIZE = 12_289
WINDOW = 100


def shape(hidden, inner, heads, kv_heads, head_dim, **more):
    return {
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 3,
        "max_position_embeddings": 4096,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        **more,
    }


SIZED = {
    "llama": shape(1152, 2816, 9, 3, 128),
    "qwen3": shape(1024, 3072, 16, 8, 128, tie_word_embeddings=True),
    "llama-wide": shape(4096, 8704, 32, 8, 128, num_hidden_layers=2),
    "qwen2": shape(448, 1208, 7, 1, 64),
    "mistral": shape(640, 1536, 8, 2, 80, sliding_window=WINDOW),
}

# Rounding may change the choice of a token's last expert, so that one must weigh little.
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 7}
GEMMA = shape(512, 1024, 4, 2, 256, sliding_window=WINDOW)
LATENT = shape(
    512, 768, 16, 16, 64, kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128,
    v_head_dim=128, first_k_dense_replace=1, moe_intermediate_size=192, n_routed_experts=6,
    num_experts_per_tok=6, n_group=1, topk_group=1, routed_scaling_factor=1.0,
)  # fmt: skip
DELTA = shape(
    512, 768, 4, 2, 256, linear_num_key_heads=2, linear_num_value_heads=4,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
)  # fmt: skip
SHARED = {"num_experts": 8, "num_experts_per_tok": 7, "moe_intermediate_size": 192}
HYBRIDS = {"qwen3_next": DELTA | SHARED, "qwen3_5_text": DELTA}
FAMILIES = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 4.0},
    "gemma3_text": GEMMA
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "phi3": shape(768, 1024, 8, 8, 96, pad_token_id=None),
    "gpt2": {
        "vocab_size": VOCAB_SIZE,
        "n_layer": 3,
        "n_embd": 384,
        "n_head": 6,
        "n_positions": 2048,
    },
    "granite": shape(512, 1024, 8, 2, 64, attention_multiplier=0.1, residual_multiplier=0.5),
    "granitemoe": shape(512, 256, 8, 2, 64, attention_multiplier=0.1, **EXPERTS),
    "mixtral": shape(512, 640, 8, 2, 64, **EXPERTS),
    "qwen3_moe": shape(
        512, 512, 8, 1, 128, moe_intermediate_size=192, num_experts=64, num_experts_per_tok=16
    ),
    "gpt_oss": shape(576, 576, 16, 2, 64, sliding_window=WINDOW, **EXPERTS),
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 192},
    **HYBRIDS,
}


def write_sized(path, name, device="cuda"):
    """Every layer passes on about what it gets, so each counts and bfloat16 stays close."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    values = copy.deepcopy((SIZED | FAMILIES)[name])
    config = AutoConfig.for_model(name.partition("-")[0], **values)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator(device).manual_seed(0)
    for key, parameter in model.named_parameters():
        parameter.data.normal_(*_spread(name, key, parameter), generator=generator)
    model.save_pretrained(path)
    return str(path)


def _spread(name, key, parameter):
    """A mean and a deviation. Sharp attention makes single keys matter in a long context."""
    sharpness = 2 if name in SIZED else 1
    if key.endswith("A_log"):
        return -3, 1  # A long memory, so that a wrong state still shows many tokens later.
    if parameter.dim() == 1 or key.endswith("bias"):
        adds_one = name.startswith("gemma") or (name in HYBRIDS and "linear_attn" not in key)
        is_scale = key.endswith("weight") and not adds_one
        return is_scale * (sharpness if "q_norm" in key else 1), 0.2
    if key.endswith(("gate.weight", "router.weight")) and "deepseek" not in name:
        return 0, 2.5 * parameter.shape[-1] ** -0.5
    inputs = parameter.shape[0 if name == "gpt2" and ".h." in key else -1]
    return 0, inputs**-0.5 * (sharpness if "q_proj" in key else 1)
