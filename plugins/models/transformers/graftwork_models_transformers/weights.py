"""Gives the modules their memory, and says where each of a checkpoint's tensors goes in it.

transformers renames some tensors and merges others when it loads them, such as all of a layer's
experts. Running its rules backwards over the empty model gives a view for each stored tensor.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

from graftwork.api import ModelContext
from graftwork_models_transformers.building import install, stored_tensors
from graftwork_models_transformers.errors import UnsupportedError

_IN_LAYER = re.compile(r"\.\d+\.")
_ONCE_STORED = (r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$")


@dataclass
class _Region:
    """One allocation, as the modules divide it and as a checkpoint does."""

    shape: torch.Size
    tensors: list[str]
    """The modules' tensors, one after another along the first dimension."""
    parts: dict[str, Tensor] = field(default_factory=dict)
    """Views of it on the meta device, by stored name."""


class Weights:
    """Make this while the model's tensors are on the meta device, and still tied."""

    def __init__(self, model: Any) -> None:
        self._model = model
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._blanks = stored_tensors(model)
        self._optional = {n: t for n, t in model.state_dict().items() if n not in self._blanks}
        """Buffers that keep their computed values unless the checkpoint has others."""
        self._computed = {name for name, _ in model.named_non_persistent_buffers()}
        self._ignored = [*_ONCE_STORED, *(model._keys_to_ignore_on_load_unexpected or ())]
        self._keys: dict[str, str | None] = {}

    def allocate(self, context: ModelContext) -> None:
        """Declare each tensor in `context.weights`, in the layout that the checkpoint has."""
        tied = defaultdict(list)
        for name, blank in self._blanks.items():
            tied[id(blank)].append(name)
            install(self._model, name, blank)  # Frees what stood in for it.
        stored = {form for name in context.config.stored_tensors() for form in self._forms(name)}
        context.weights.update(
            {n: t for n, t in self._optional.items() if n in stored or not stored}
        )
        self._keys |= {name: name for name in context.weights}
        copies = self._model.all_tied_weights_keys
        # Of tied tensors one is read: the original, unless the checkpoint holds only a copy.
        read = {
            max(names, key=lambda name: (name in stored, name not in copies)): names
            for names in tied.values()
        }
        for region in self._regions(read, stored):
            dtype = self._dtype(region.tensors[0], context.dtype)
            if len(region.shape) > 1 and _IN_LAYER.search(region.tensors[0]):
                whole = context.empty_matrix(region.shape, dtype)
            else:
                whole = torch.empty(region.shape, dtype=dtype, device=context.device)
            runs = whole.view(-1).split_with_sizes(
                [self._blanks[n].numel() for n in region.tensors]
            )
            for name, run in zip(region.tensors, runs, strict=True):
                for alias in read[name]:
                    install(self._model, alias, run.view(self._blanks[name].shape))
                self._keys |= {alias: None for alias in read[name] if alias != name}
            for key, part in region.parts.items():
                place = whole.as_strided(part.shape, part.stride(), part.storage_offset())
                context.weights[key] = place
                self._keys[key] = self._keys[self._renamed(key)] = key

    def key(self, stored_name: str) -> str | None:
        """The key in `context.weights`, or None for a tensor that transformers too would skip."""
        forms = self._forms(stored_name)
        for form in forms:
            if form in self._keys:
                return self._keys[form]
        is_computed = self._computed.intersection(forms)
        is_ignored = any(re.search(p, form) for p in self._ignored for form in forms[:2])
        return None if is_computed or is_ignored else stored_name

    def _regions(self, names: Collection[str], stored: Collection[str]) -> Iterator[_Region]:
        """The published layout, or the modules' own for tensors that are stored like that."""
        blanks = {name: self._blanks[name] for name in names}
        with _ViewsOnly(blanks) as traced:
            for key, part in revert_weight_conversion(self._model, blanks).items():
                if region := traced.regions.get(part.untyped_storage()):
                    region.parts[key] = part
        for region in traced.regions.values():
            is_published = any(self._renamed(key) in stored for key in region.parts)
            if not is_published and all(name in stored for name in region.tensors):
                yield from (_Region(blanks[n].shape, [n], {n: blanks[n]}) for n in region.tensors)
            elif sum(part.numel() for part in region.parts.values()) == region.shape.numel():
                yield region
            else:
                raise UnsupportedError(
                    f"transformers computes its {region.tensors[0]} from the stored tensors"
                )

    def _dtype(self, name: str, dtype: torch.dtype) -> torch.dtype:
        blank = self._blanks[name]
        if not isinstance(blank, nn.Parameter) or not blank.is_floating_point():
            return blank.dtype
        plan = self._model._get_dtype_plan(dtype)
        return next((kept for pattern, kept in plan.items() if re.search(pattern, name)), dtype)

    def _forms(self, stored_name: str) -> list[str]:
        renamed = self._renamed(stored_name)
        return [stored_name, renamed, f"{self._model.base_model_prefix}.{renamed}"]

    def _renamed(self, name: str) -> str:
        for rule in self._renamings:
            name, _ = rule.rename_source_key(name)
        return name


class _ViewsOnly(TorchFunctionMode):
    """Keeps transformers' rules from copying, and follows which memory each result lies in."""

    def __init__(self, blanks: Mapping[str, Tensor]) -> None:
        self._names = {id(blank): name for name, blank in blanks.items()}
        self.regions = {t.untyped_storage(): _Region(t.shape, [name]) for name, t in blanks.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        result = func(*args, **kwargs or {})
        if func is torch.cat and all(self._is_run_of_rows(t, result) for t in args[0]):
            for tensor in args[0]:
                del self.regions[tensor.untyped_storage()]
            names = [self._names[id(tensor)] for tensor in args[0]]
            self.regions[result.untyped_storage()] = _Region(result.shape, names)
        return result

    def _is_run_of_rows(self, tensor: Tensor, whole: Tensor) -> bool:
        return id(tensor) in self._names and tensor.shape[1:] == whole.shape[1:]
