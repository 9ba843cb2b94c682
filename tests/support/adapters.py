"""Random adapters, written by PEFT, and PEFT's results for them."""

import copy
import json
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from graftwork import testing
from tests.support.offline import import_bitsandbytes
from tests.support.reference import LOGPROBS, TOLERANCE, Reference

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
MIXED = {
    "all": {"r": 8, "lora_alpha": 16, "target_modules": PROJECTIONS},
    "rslora": {
        "r": 16,
        "lora_alpha": 6,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj"],
    },
    "patterns": {
        "r": 3,
        "lora_alpha": 4,
        "rank_pattern": {"up_proj": 40, r"layers\.1\..*\.k_proj": 1},
        "alpha_pattern": {"up_proj": 30, "^model.layers.0.self_attn.o_proj": 2.5},
        "target_modules": r".*\.(k|o|up)_proj",
    },
    "layer": {"r": 5, "target_modules": ["gate_proj", "down_proj"], "layers_to_transform": [1]},
    "vocabulary": {"r": 4, "lora_alpha": 4, "target_modules": ["embed_tokens", "lm_head"]},
}


class PeftContract(testing.LoraContract):
    def write(self, folder, matrices):
        tensors = {}
        for name, (a, b) in matrices.items():
            key = f"{name}.lora_embedding_{{}}" if name == "embed" else f"{name}.lora_{{}}.weight"
            tensors |= {key.format("A"): a, key.format("B"): b}
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": len(a), "lora_alpha": len(a)}))


class Tuned(Reference):
    """A copy of `base` with a new adapter, which is saved at `path`."""

    def __init__(self, base, path, seed=0, **config):
        from peft import LoraConfig, get_peft_model

        import_bitsandbytes()
        self.path = str(path)
        with warnings.catch_warnings(action="ignore"):  # PEFT remarks on embeddings and GPT-2.
            self.model = get_peft_model(copy.deepcopy(base.model), LoraConfig(**config)).eval()
            self.randomize(seed)
            self.model.save_pretrained(path)

    def randomize(self, seed):
        """A delta is then about half as large as its input."""
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.model.named_parameters():
            if ".lora_" in name:
                spread = 1 if "embedding_A" in name else parameter.shape[-1] ** -0.5
                spread *= 0.25 if "_B" in name else 1
                parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * spread)


def write_mixed(base, folder, configs=MIXED):
    """By name. None is the base model."""
    numbered = enumerate(configs.items())
    tuned = {name: Tuned(base, folder / name, seed, **config) for seed, (name, config) in numbered}
    return {None: base} | tuned


def lora_paths(references):
    return {name: reference.path for name, reference in references.items() if name}


def check_mixed(engine, references, prompts, new_tokens, *, tolerance=TOLERANCE, **keywords):
    """One batch of every prompt under every adapter. Returns the results by name."""
    cases = [(name, prompt) for prompt in prompts for name in references]
    lengths = [new_tokens - index % new_tokens for index in range(len(cases))]
    results = engine.generate(
        input_ids=[prompt for _, prompt in cases],
        lora_path=[name for name, _ in cases],
        sampling_params=[
            {"temperature": 0, "max_new_tokens": length, "ignore_eos": True} for length in lengths
        ],
        **LOGPROBS | keywords,
    )
    by_name = {name: [] for name in references}
    for (name, prompt), result in zip(cases, results, strict=True):
        references[name].assert_matches(prompt, result, tolerance=tolerance)
        by_name[name].append(result)
    return by_name


def altered(source, path, tensors=dict, **settings):
    """A copy of an adapter with other settings, and with what `tensors` makes of its tensors."""
    path.mkdir(exist_ok=True)
    config = json.loads(Path(source, "adapter_config.json").read_text())
    (path / "adapter_config.json").write_text(json.dumps(config | settings))
    stored = tensors(load_file(Path(source, "adapter_model.safetensors")))
    save_file({name: t.clone() for name, t in stored.items()}, path / "adapter_model.safetensors")
    return str(path)
