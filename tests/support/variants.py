"""The configs under test. Windows and original lengths are short, so that prompts outgrow them."""

from tests.support.checkpoints import write_checkpoint

WINDOW = 12


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **parameters}}


def yarn(**parameters):
    return rope("yarn", **{"factor": 4.0, "original_max_position_embeddings": 128} | parameters)


def longrope(**parameters):
    short = [1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7]
    return rope("longrope", short_factor=short, long_factor=[f**3 for f in short], **parameters)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW}
SLIDING_FIRST = {"layer_types": ["sliding_attention", "full_attention"]}

MAIN = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {**QWEN_WINDOW, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "llama-linear": rope("linear", factor=3.0),
    "llama-dynamic": rope("dynamic", factor=3.0),
    "llama-llama3": rope("llama3", **LLAMA3, original_max_position_embeddings=64),
    "llama-yarn": yarn(),
    "llama-longrope": longrope(original_max_position_embeddings=4),
}
"""Each architecture and each RoPE scaling. A name starts with its `model_type`."""

GEMMA = {"head_dim": 32, "sliding_window": WINDOW, "query_pre_attn_scalar": 24}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
PHI3 = {"pad_token_id": None, "original_max_position_embeddings": 512}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.05,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 40}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}

FAMILIES = {
    "gemma2": {**GEMMA, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 6.0},
    "gemma3_text": {**GEMMA, **SLIDING_FIRST, "rope_parameters": GEMMA3_ROPE},
    "phi3": {**PHI3, "sliding_window": WINDOW, **rope("default", partial_rotary_factor=0.75)},
    "gpt2": {},
    "granite": GRANITE,
    "granitemoe": {**GRANITE, **EXPERTS, "tie_word_embeddings": True},
    "mixtral": {**EXPERTS, "sliding_window": WINDOW},
    "qwen3_moe": {**QWEN_EXPERTS, "norm_topk_prob": True, "head_dim": 32},
    "gpt_oss": {
        **EXPERTS,
        **yarn(truncate=False),
        "head_dim": 16,
        "sliding_window": WINDOW,
        "swiglu_limit": 2.0,
    },
    "deepseek_v2": {**DEEPSEEK, "q_lora_rank": None, **yarn(mscale=0.7, mscale_all_dim=0.7)},
    "deepseek_v3": {**DEEPSEEK, **yarn(mscale=1.0, mscale_all_dim=1.0)},
}
"""The other architectures, each with as many of its features as go together."""

FAMILY_OPTIONS = {
    "gemma2-uncapped": {
        **GEMMA,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    "gemma3_text-pattern": {**GEMMA, "sliding_window_pattern": 2, "final_logit_softcapping": 6.0},
    "phi3-longrope": {**PHI3, **longrope(), "original_max_position_embeddings": 4},
    "gpt2-scaled-by-layer": {
        "scale_attn_by_inverse_layer_idx": True,
        "n_inner": 40,
        "activation_function": "gelu",
        "tie_word_embeddings": False,
    },
    "gpt2-unscaled": {"scale_attn_weights": False},
    "granite-biases": {**GRANITE, "attention_bias": True, "mlp_bias": True},
    "qwen3_moe-dense-first": {**QWEN_EXPERTS, **QWEN_WINDOW, "mlp_only_layers": [0]},
    "qwen3_moe-sparse-step": {**QWEN_EXPERTS, "decoder_sparse_step": 2, "attention_bias": True},
    "deepseek_v2-groups": {
        **DEEPSEEK,
        "topk_method": "group_limited_greedy",
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 0.05,
    },
    "deepseek_v3-halves": {**DEEPSEEK, "rope_interleave": False, "norm_topk_prob": False},
}

DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
}
SHARED_EXPERT = {**QWEN_EXPERTS, "shared_expert_intermediate_size": 40}
MROPE = rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
HYBRIDS = {
    "qwen3_next": {**DELTA, **SHARED_EXPERT, "mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5_text": {**DELTA, **MROPE, "tie_word_embeddings": True, "attention_bias": True},
    "qwen3_5_moe_text": {**DELTA, **SHARED_EXPERT, **MROPE, "linear_conv_kernel_dim": 3},
}
"""With recurrent layers, and so without prefix reuse."""

ALL = MAIN | {
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "llama-wide-heads": {"head_dim": 24, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "llama-gelu": {"hidden_act": "gelu"},
    "llama-gelu-tanh": {"hidden_act": "gelu_pytorch_tanh"},
    "llama-yarn-ramp": yarn(beta_fast=8.0, beta_slow=2.0, truncate=False, attention_factor=1.3),
    "llama-yarn-mscale": yarn(mscale=2.0, mscale_all_dim=0.5),
    "llama-yarn-implied": yarn(factor=None),
    "llama-longrope-short": longrope(original_max_position_embeddings=512, factor=4.0),
    "mistral-no-window": {"sliding_window": None, "head_dim": 8},
    "mistral-layer-types": {"sliding_window": WINDOW, "head_dim": 16, **SLIDING_FIRST},
    "qwen2-window-unused": {"sliding_window": WINDOW, "max_window_layers": 0},
    "qwen3-layer-types": {**QWEN_WINDOW, **SLIDING_FIRST, "head_dim": 16, "attention_bias": True},
}
ALL |= FAMILIES | FAMILY_OPTIONS | HYBRIDS


def write_variant(path, name):
    return write_checkpoint(path, name.partition("-")[0], **ALL[name])
