"""Tiny random checkpoints that embed or classify, and what transformers makes of them."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from tests.support.checkpoints import BOS, BOS_ID, EOS, EOS_ID, TINY, randomize, write_tokenizer

PAD_ID = 1
POSITIONS = 66


class Checkpoint:
    """A base model or, with `labels`, a classifier. Its tokenizer marks pairs as BERT's does."""

    def __init__(self, path, model_type, labels=(), **values):
        self.path = str(path)
        values = TINY | {"max_position_embeddings": POSITIONS, "pad_token_id": PAD_ID} | values
        if labels:
            values["id2label"] = dict(enumerate(labels))
        auto = AutoModelForSequenceClassification if labels else AutoModel
        self.model = auto.from_config(AutoConfig.for_model(model_type, **values)).eval()
        randomize(self.model, 0)
        for name, parameter in self.model.named_parameters():
            if name.endswith("LayerNorm.weight"):
                parameter.data += 1
        self.model.save_pretrained(path)
        self.tokenizer = _write_pair_tokenizer(path, has_types=model_type == "bert")

    @torch.inference_mode()
    def run(self, ids, **inputs):
        """One prompt's logits, or else its final hidden states."""
        inputs = {name: torch.tensor([row]) for name, row in inputs.items()}
        return self.model(torch.tensor([ids]), **inputs)[0][0]

    def run_text(self, *texts, **options):
        inputs = dict(self.tokenizer(*texts, **options))
        return self.run(inputs.pop("input_ids"), **inputs)

    def write(self, name, value):
        file = Path(self.path, name)
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(value))

    def add_modules(self, *modules):
        """Each is a class of sentence-transformers, and its config or None."""
        listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        for index, (kind, config) in enumerate(modules, 1):
            listed.append(
                {"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"}
            )
            if config is not None:
                self.write(f"{index}_{kind}/config.json", config)
        self.write("modules.json", [m | {"idx": i, "name": str(i)} for i, m in enumerate(listed)])

    def add_every_module(self, modes):
        """Pooling, Dense and Normalize. Gives the function that the last two compute."""
        inputs, generator = len(modes) * TINY["hidden_size"], torch.Generator().manual_seed(0)
        self.add_modules(
            ("Pooling", {"embedding_dimension": TINY["hidden_size"], "pooling_mode": modes}),
            ("Dense", {"in_features": inputs, "out_features": 24}),
            ("Normalize", None),
        )
        weight, bias = (0.02 * torch.randn(s, generator=generator) for s in ((24, inputs), (24,)))
        tensors = {"linear.weight": weight, "linear.bias": bias}
        save_file(tensors, Path(self.path, "2_Dense", "model.safetensors"))
        return lambda pooled: unit(torch.tanh(weight @ pooled + bias))


def unit(vector):
    return vector / vector.norm()


def _write_pair_tokenizer(path, has_types):
    write_tokenizer(path)
    backend = Tokenizer.from_file(str(Path(path, "tokenizer.json")))
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A {EOS}",
        pair=f"{BOS} $A {EOS} $B:1 {EOS}:1",
        special_tokens=[(BOS, BOS_ID), (EOS, EOS_ID)],
    )
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="\u0101", model_input_names=names
    )
    tokenizer.save_pretrained(path)
    return tokenizer
