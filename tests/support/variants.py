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


def write_variant(path, name):
    return write_checkpoint(path, name.partition("-")[0], **ALL[name])
