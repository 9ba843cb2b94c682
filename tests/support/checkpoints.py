"""Tiny random checkpoints, written by transformers without the network."""

import copy
import json
from pathlib import Path

VOCAB_SIZE = 272
"""The 256 bytes, the special tokens, and a few ids that the tokenizer lacks, as in real models."""
BOS, EOS, TURN_START = "<s>", "</s>", "<|turn|>"
BOS_ID, EOS_ID, TURN_START_ID = 256, 257, 258

CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "<|turn|>{{ message['role'] }}\n{{ message['content'] }}{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
}


def write_checkpoint(path, architecture="llama", tokenizer=True, *, seed=0, **config_overrides):
    """Write a float32 model of that `model_type` and return its directory as a string."""
    from transformers import AutoConfig, AutoModelForCausalLM

    # transformers fills in nested values in place.
    config = AutoConfig.for_model(architecture, **copy.deepcopy(TINY | config_overrides))
    model = AutoModelForCausalLM.from_config(config)
    randomize(model, seed)
    model.save_pretrained(path)
    if tokenizer:
        write_tokenizer(path)
    return str(path)


def randomize(model, seed):
    # Default initialization leaves attention nearly uniform, norms at one and biases at zero,
    # which hides wrong positions and forgotten weights.
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        mean = (
            1.0
            if name.endswith(("norm.weight", "ln_1.weight", "ln_2.weight", "ln_f.weight"))
            else 0.0
        )
        if name.endswith("A_log"):
            mean = -3.5  # A long memory, so that a wrong state still shows many tokens later.
        parameter.data.normal_(mean, 0.2, generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)


def write_tokenizer(path):
    """Write a tokenizer whose ids below 256 are the bytes of UTF-8. It starts a text with BOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([BOS, EOS, TURN_START])
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, BOS_ID)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=CHAT_TEMPLATE
    ).save_pretrained(path)


def edit_config(path, drop=(), **values):
    """Change config.json in place, for what transformers reads but no longer writes."""
    file = Path(path, "config.json")
    config = {key: value for key, value in json.loads(file.read_bytes()).items() if key not in drop}
    file.write_text(json.dumps(config | values))


def edit_weights(path, edit):
    """Replace the stored tensors with what `edit` makes of them, both by name."""
    from safetensors.torch import load_file, save_file

    file = Path(path, "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in edit(load_file(file)).items()}, file)
