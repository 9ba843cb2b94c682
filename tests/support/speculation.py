"""Proposers for tests, and EAGLE heads in transformers' modules, which they train and save."""

import functools
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from graftwork.api import Drafts, Proposer, Provider, hookimpl
from tests.support.checkpoints import TINY, edit_weights, write_checkpoint

PINNED = {"speculative_num_steps": 4, "speculative_adaptive": False}


class Oracle:
    """A plugin. `oracle` drafts from the texts that it was told, but spoils every `period`th."""

    def __init__(self):
        self.texts, self.period, self.reply = [], 7, None

    @hookimpl
    def graftwork_proposers(self):
        yield Provider("oracle", functools.partial(_Oracle, plugin=self))


class _Oracle(Proposer):
    def __init__(self, context, plugin):
        super().__init__(context)
        self._plugin = plugin

    def propose(self, requests):
        if self._plugin.reply:
            return self._plugin.reply(requests)
        chains = [self._chain(r.token_ids.tolist(), r.max_drafts) for r in requests]
        return Drafts(counts=list(map(len, chains)), token_ids=[t for c in chains for t in c])

    def _chain(self, known, most):
        text = next((text for text in self._plugin.texts if text[: len(known)] == known), [])
        period = self._plugin.period
        ahead = enumerate(text[len(known) :][:most], len(known))
        return [token_id ^ (position % period == 0) for position, token_id in ahead]


class Spy:
    """A plugin. `spy` wraps another proposer, and lists each text with what was drafted for it."""

    def __init__(self, wrapped):
        self.wrapped, self.seen = wrapped, []

    @hookimpl
    def graftwork_proposers(self):
        yield Provider("spy", functools.partial(_Spy, plugin=self))


class _Spy(Proposer):
    def __init__(self, context, plugin):
        super().__init__(context)
        self._inner, self._seen = context.build(plugin.wrapped), plugin.seen

    def propose(self, requests):
        drafts = self._inner.propose(requests)
        ids = iter(self.context.platform.download(drafts.token_ids).wait().tolist())
        for request, count in zip(requests, drafts.counts, strict=True):
            self._seen.append((request.token_ids.tolist(), [next(ids) for _ in range(count)]))
        return drafts


def write_tame_target(path, **overrides):
    """A Llama whose next token leans on the last, so that a head can learn much of it quickly."""

    def damp(tensors):
        mixes = ("o_proj.weight", "down_proj.weight")
        return {name: t * 0.01 if name.endswith(mixes) else t for name, t in tensors.items()}

    edit_weights(write_checkpoint(path, **{"num_hidden_layers": 6} | overrides), damp)
    return str(path)


class ReferenceHead(torch.nn.Module):
    """EAGLE, or with `third` EAGLE-3. Its parameters have the names of the published heads.

    `taps` are the layers whose inputs EAGLE-3 reads, or empty for the final state. `switches` name
    the norms of its later kinds. With `qwen` it has two of Qwen3's layers.
    """

    def __init__(self, target_path, third, taps=None, switches=(), qwen=False):
        super().__init__()
        torch.manual_seed(0)
        target = AutoModelForCausalLM.from_pretrained(target_path).requires_grad_(False)
        self.target, self.third = lambda: target, third  # Not a submodule, and so not saved.
        self.taps, self.switches = taps, dict.fromkeys(switches, True)
        self.values = TINY | {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLM"]}
        config, size = LlamaConfig(**self.values, attn_implementation="sdpa"), TINY["hidden_size"]
        self.rotary = llama.LlamaRotaryEmbedding(config)
        layer = llama.LlamaDecoderLayer(config, 0)
        if qwen:
            config = Qwen3Config(**TINY | {"head_dim": config.head_dim}, attn_implementation="sdpa")
            layer = Qwen3DecoderLayer(config, 0)
            self.layers = torch.nn.ModuleDict({"1": Qwen3DecoderLayer(config, 1)})
        if not third:
            del layer.input_layernorm
            self.layers, self.fc = torch.nn.ModuleList([layer]), torch.nn.Linear(2 * size, size)
            return
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, torch.nn.Linear(2 * size, outputs, bias=False))
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(size), llama.LlamaRMSNorm(size)
        self.midlayer, self.fc = layer, torch.nn.Linear(3 * size, size, bias=False)
        self.kept = torch.tensor([i for i in range(TINY["vocab_size"]) if i % 40])
        self.lm_head = torch.nn.Linear(size, len(self.kept), bias=False)
        if "fc_norm" in switches:
            self.fc_norm = torch.nn.ModuleList(llama.LlamaRMSNorm(size) for _ in range(3))
        if "norm_before_fc" in switches:
            self.input_norm = llama.LlamaRMSNorm(3 * size)

    def observe(self, ids):
        """What the head reads of the target, and the target's logits."""
        last, norm = [], self.target().model.norm
        with norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
            output = self.target()(ids, output_hidden_states=True)
        *states, final = output.hidden_states
        depth, states = len(states), states + last
        three = torch.cat([states[i] for i in self.taps or (2, depth // 2, depth - 3)], -1)
        return three if self.third and self.taps != [] else final, output.logits

    def forward(self, features, next_ids):
        embedded = self.target().model.embed_tokens(next_ids)
        if self.third:
            layer, hidden = self.midlayer, features
            x = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(features)], -1)
            if "norm_before_residual" in self.switches:
                hidden = layer.hidden_norm(features)
        else:
            layer = self.layers[0]
            x = hidden = self.fc(torch.cat([embedded, features], -1))
        angles = self.rotary(x, torch.arange(x.shape[1])[None])
        hidden = hidden + layer.self_attn(x, position_embeddings=angles, attention_mask=None)[0]
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        if self.third and hasattr(self, "layers"):
            hidden = self.layers["1"](hidden, position_embeddings=angles)
        return self.norm(hidden) if "norm_output" in self.switches else hidden

    def features(self, observed):
        if "fc_norm" in self.switches:
            parts = zip(self.fc_norm, observed.chunk(3, -1), strict=True)
            observed = torch.cat([norm(part) for norm, part in parts], -1)
        if "norm_before_fc" in self.switches:
            observed = self.input_norm(observed)
        return self.fc(observed) if self.third and self.taps != [] else observed

    def logits(self, hidden):
        if self.third and "norm_output" not in self.switches:
            hidden = self.norm(hidden)
        if not hasattr(self, "lm_head"):
            return self.target().lm_head(hidden)
        logits = hidden.new_full((*hidden.shape[:-1], TINY["vocab_size"]), -1e4)
        return logits.index_copy(-1, self.kept, self.lm_head(hidden))

    def fit(self, steps):
        """To the target's likeliest token, on random texts."""
        ids = torch.randint(TINY["vocab_size"], (128, 17))
        observed, logits = self.observe(ids)
        labels, optimizer = logits.argmax(-1), torch.optim.Adam(self.parameters(), 1e-2)
        for step in range(steps):
            part = slice(step % 8, None, 8)
            guess = self.logits(self(self.features(observed[part, :-1]), ids[part, 1:]))
            loss = torch.nn.functional.cross_entropy(guess.mT, labels[part, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    @torch.no_grad()
    def draft(self, text, count):
        """Greedily, with no cache of any kind."""
        ids = torch.tensor([text])
        features = self.features(self.observe(ids[:, :-1])[0])
        for _ in range(count):
            hidden = self(features, ids[:, 1:])[:, -1:]
            features = torch.cat([features, hidden], 1)
            ids = torch.cat([ids, self.logits(hidden).argmax(-1)], 1)
        return ids[0, len(text) :].tolist()

    def save(self, path):
        tensors, values = dict(self.state_dict()), self.values | self.switches
        if hasattr(self, "lm_head"):
            values["draft_vocab_size"] = len(self.kept)
            tensors["d2t"] = self.kept - torch.arange(len(self.kept))
            tensors["t2d"] = torch.isin(torch.arange(TINY["vocab_size"]), self.kept)
        if self.third:
            save_file(tensors, Path(path, "model.safetensors"))
        else:
            tensors["embed_tokens.weight"] = self.target().model.embed_tokens.weight.data
            torch.save(tensors, Path(path, "pytorch_model.bin"))
        Path(path, "config.json").write_text(json.dumps(values))
        return str(path)


def write_near_copy(path, original, noise=0.01):
    """A draft model that often agrees with the original, and often doesn't."""
    for file in Path(original).glob("*"):
        Path(path, file.name).write_bytes(file.read_bytes())
    generator = torch.Generator().manual_seed(0)
    edit_weights(
        path,
        lambda tensors: {
            name: t + noise * t.std() * torch.randn(t.shape, generator=generator).to(t)
            for name, t in tensors.items()
        },
    )
    return str(path)


def count_drafts(results):
    """The accepted and the rejected, from `meta_info`."""
    metas = [r["meta_info"] for r in results if "spec_verify_ct" in r["meta_info"]]
    accepted = [round((m["spec_accept_length"] - 1) * m["spec_verify_ct"]) for m in metas]
    rejected = [
        round(count / m["spec_accept_rate"]) - count if count else m["spec_verify_ct"]
        for count, m in zip(accepted, metas, strict=True)
    ]
    return sum(accepted), sum(rejected)
