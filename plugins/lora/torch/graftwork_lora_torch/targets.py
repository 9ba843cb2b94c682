"""The matrices of a model that an adapter can change."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from graftwork.api import ConfigurationError, Model
from graftwork.layers import Embedding, Linear, LogitsHead, Share

Layer = Linear | Embedding | LogitsHead

_STACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """What PEFT calls a module. An embedding's inputs are the vocabulary."""

    index: int
    layer: Layer
    input_share: Share
    output_share: Share
    start: int
    """Its first column in the layer's result."""
    allowed: bool
    """By `lora_target_modules`."""

    @cached_property
    def inputs(self) -> int:
        return self.input_share.size

    @cached_property
    def outputs(self) -> int:
        return self.output_share.size


class Targets:
    def __init__(self, model: Model, wanted: Collection[str]) -> None:
        self._model = model
        self.all: list[Target] = []
        self.by_layer: dict[Layer, list[Target]] = {}
        """The layers with any that is allowed. A layer's targets have consecutive indices."""
        self._by_name: dict[str, Target] = {}
        unmatched = set(wanted) - {"all"}
        for layer in model.context.adaptable:
            if not isinstance(layer, Layer):
                continue
            inputs, sizes = _shape(layer)
            start = 0
            for name, outputs in sizes.items():
                matches = {module for module in wanted if _is_module(name, module)}
                unmatched -= matches
                allowed = bool(matches) or not wanted or "all" in wanted
                self._by_name[name] = target = Target(
                    index=len(self.all),
                    layer=layer,
                    input_share=inputs,
                    output_share=outputs,
                    start=start,
                    allowed=allowed,
                )
                self.all.append(target)
                start += outputs.size
            if any(target.allowed for target in self.all[-len(sizes) :]):
                self.by_layer[layer] = self.all[-len(sizes) :]
        asked = sorted(set(wanted))
        on_no_rank = model.context.least([int(module in unmatched) for module in asked])
        if unmatched := set(compress(asked, on_no_rank)):
            known = dict.fromkeys(name.rpartition(".")[2] for name in self._by_name)
            raise ConfigurationError(
                f"lora_target_modules names {', '.join(sorted(unmatched))}, which this model "
                f"can't adapt. Choose from: {', '.join(known)}."
            )

    def find(self, module: str) -> Target | None:
        """By its name in the model that the adapter was trained on."""
        if target := self._by_name.get(module):
            return target
        name = self._model.weight_name(f"{module}.weight") or ""
        return self._by_name.get(name.removesuffix(".weight"))

    def is_elsewhere(self, module: str) -> bool:
        """Whether it is left to another stage of a pipeline, which checks it too."""
        model = self._model
        name = model.weight_name(f"{module}.weight") or module
        return model.context.stage.count > 1 and model.context.is_elsewhere(name)


def _shape(layer: Layer) -> tuple[Share, dict[str, Share]]:
    if isinstance(layer, Linear):
        return layer.input_share, layer.output_shares
    vocabulary, size = Share.of(layer.share.whole), Share.of(layer.weight.shape[1])
    if isinstance(layer, Embedding):
        return vocabulary, {layer.prefix: size}
    return size, {layer.prefix: vocabulary}


def _is_module(name: str, module: str) -> bool:
    """As in SGLang, a stack and its parts stand for each other where a model has only one."""
    last = name.rpartition(".")[2]
    stacked = last in _STACKED.get(module, ()) or module in _STACKED.get(last, ())
    return stacked or f".{name}".endswith(f".{module}")
