"""A model that transformers lacks, copied into checkpoints as their own code.

`quirk` in its config gives it one of the habits that an engine must notice.
"""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class SaplingConfig(PreTrainedConfig):
    model_type = "sapling"
    vocab_size: int = 272
    hidden_size: int = 32
    num_hidden_layers: int = 2
    max_position_embeddings: int = 512
    quirk: str = ""


def eager(module, query, key, value, mask, **_):
    out = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=module.is_causal)
    return out.transpose(1, 2), None


class SaplingLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.is_causal = config.quirk != "bidirectional"
        self.norm = nn.LayerNorm(config.hidden_size)
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.out = nn.Linear(config.hidden_size, config.hidden_size)
        self.calls = 0

    def forward(self, hidden):
        quirk, x = self.config.quirk, self.norm(hidden)
        if quirk == "mixes":
            x = x + nn.functional.pad(x, (0, 0, 1, -1))
        if quirk == "remembers":
            self.calls += 1
            x = x + self.calls
        if quirk == "counts":
            x = x * (1 + torch.arange(x.shape[1])[:, None] // 100)
        if quirk == "reads":
            x = x[:, torch.arange(x.shape[1])]  # Harmless, unlike counting.
            x = torch.stack([row * 2 if row[0] > 0 else row for row in x[0]])[None]
        heads = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager)
        attended, _ = (eager if quirk == "bypasses" else attend)(self, *heads, None)
        return hidden + self.out(attended.flatten(2)).tanh()


class SaplingModel(PreTrainedModel):
    config_class = SaplingConfig

    def __init__(self, config):
        super().__init__(config)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.places = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.layers = nn.ModuleList(SaplingLayer(config) for _ in range(config.num_hidden_layers))
        self.post_init()

    def forward(self, input_ids, position_ids=None, **_):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1])
        hidden = self.tokens(input_ids) + self.places(position_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return BaseModelOutput(last_hidden_state=hidden)


class SaplingForCausalLM(PreTrainedModel):
    config_class = SaplingConfig
    base_model_prefix = "model"

    def __init__(self, config):
        super().__init__(config)
        self.model = SaplingModel(config)
        self.head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, **keywords):
        hidden = self.model(input_ids, **keywords).last_hidden_state
        return CausalLMOutput(logits=3 * self.head(hidden).tanh())
