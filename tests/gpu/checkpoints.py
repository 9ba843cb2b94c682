"""Random checkpoints that are wide enough to span several tiles of each kernel."""

from pathlib import Path

VOCAB_SIZE = 12_289
COMMON = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 3, "max_position_embeddings": 4096}


def shape(hidden, inner, heads, kv_heads, head_dim, **more):
    return COMMON | {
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
    "mistral": shape(640, 1536, 8, 2, 80, sliding_window=100),
}


def write_sized(path, name):
    """Every layer passes on about what it gets, so each counts and bfloat16 stays close."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(name.partition("-")[0], **SIZED[name])
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator("cuda").manual_seed(0)
    for key, parameter in model.named_parameters():
        std = parameter.shape[1] ** -0.5 if parameter.dim() == 2 else 0.2
        # Sharp attention makes single keys matter in a long context.
        mean = {"q_norm": 2.0}.get(key.split(".")[-2], float(key.endswith("norm.weight")))
        parameter.data.normal_(
            mean, std * (2 if "q_proj.weight" in key else 1), generator=generator
        )
    model.save_pretrained(Path(path))
    return str(path)
