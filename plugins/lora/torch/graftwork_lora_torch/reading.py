"""Checks an adapter against the model, and packs it as a slot holds it. Runs off the step loop."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import RequestError
from graftwork.layers import Embedding, Linear
from graftwork_lora_torch.config import Config, parse_config
from graftwork_lora_torch.files import find_adapter, open_adapter
from graftwork_lora_torch.targets import Target, Targets

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:lora_(?P<half>[AB])\.weight|lora_embedding_(?P<embedding_half>[AB])|(?:base_layer\.)?weight)"
)
_MATRICES = (".lora_A.weight", ".lora_B.weight")
_NAMES_SHOWN = 5


def padded(elements: int) -> int:
    """Each matrix starts on a boundary that suits wide loads."""
    return -(-elements // 64) * 64


@dataclass(frozen=True)
class Contents:
    """A target's delta is `x @ A.T @ B`, for A of `[rank, inputs]` and B of `[rank, outputs]`."""

    data: NDArray[np.uint8]
    """Every A and B in the model's dtype. The scale is part of B."""
    table: NDArray[np.int64]
    """For each target: the element at which A starts, that at which B does, and the rank or 0."""
    digest: str


@dataclass(frozen=True)
class BaseCopy:
    """PEFT saves the model's own embedding and head beside an adapter that targets either."""

    name: str
    stored: NDArray[np.uint8]
    weight: Tensor


@dataclass
class Reader:
    targets: Targets
    dtype: torch.dtype
    download_dir: str | None
    max_rank: int

    def read(self, path: str) -> tuple[Path, Contents, list[BaseCopy]]:
        try:
            folder = find_adapter(path, self.download_dir)
            return folder, *self._read(folder)
        except Exception as error:
            known = isinstance(error, RequestError)
            cause = error if known else f"Reading it failed with {type(error).__name__}: {error}"
            raise RequestError(f"The adapter at {path} can't be loaded. {cause}") from None

    def _read(self, folder: Path) -> tuple[Contents, list[BaseCopy]]:
        text, tensors = open_adapter(folder)
        config, refused = parse_config(text)
        foreign = {name: tensors.pop(name) for name in sorted(tensors) if self._is_foreign(name)}
        halves, copies, left_over = self._sort(config, tensors)
        if config.ensure_weight_tying and any(not isinstance(t.layer, Linear) for t in halves):
            refused.append("ensure_weight_tying")
        if refused:
            raise RequestError(
                f"It sets {', '.join(refused)}, which can't be applied."
                f"{_listing('Left over', [*left_over, *copies])} "
                "Merge the adapter into a checkpoint, and serve that."
            )
        if left_over or not (halves or any(".lora_" in name for name in foreign)):
            raise RequestError(
                f"It must change this model, and all its tensors must be applied."
                f"{_listing('Left over', left_over)} Check that it was made for this model, and "
                "that its config targets them. Experts, routers, the expansion of latent "
                "attention and vision towers take no adapters."
            )
        checked = [self._base_copy(name, target, tensors[name]) for name, target in copies.items()]
        pairs = {t: self._pair(config, t, halves[t]) for t in sorted(halves, key=lambda t: t.index)}
        contents = self._pack(pairs)
        if foreign:  # The digest names cached KV, which the other stages' parts change too.
            digest = hashlib.sha256(repr((contents.digest, text, *foreign)).encode())
            for tensor in foreign.values():
                digest.update(_as_bytes(tensor).data)
            contents = replace(contents, digest=digest.hexdigest())
        return contents, checked

    def _is_foreign(self, name: str) -> bool:
        key = _KEY.fullmatch(name)
        return key is not None and self.targets.is_elsewhere(key["module"])

    def _sort(
        self, config: Config, tensors: dict[str, Tensor]
    ) -> tuple[dict[Target, dict[str, tuple[str, Tensor]]], dict[str, Target], list[str]]:
        """Each target's A and B with their module's name, the base's weights, and the rest."""
        halves: dict[Target, dict[str, tuple[str, Tensor]]] = {}
        copies, left_over = {}, []
        for name, tensor in tensors.items():
            key = _KEY.fullmatch(name)
            if not (key and (target := self.targets.find(key["module"]))):
                left_over += [] if _is_untrained(name, tensors) else [name]
                continue
            half = key["embedding_half" if isinstance(target.layer, Embedding) else "half"]
            if half and config.adapts(key["module"]) and half not in halves.get(target, ()):
                halves.setdefault(target, {})[half] = key["module"], tensor
            elif key["half"] or key["embedding_half"] or isinstance(target.layer, Linear):
                left_over.append(name)
            else:
                copies[name] = target
        return halves, copies, left_over

    def _base_copy(self, name: str, target: Target, stored: Tensor) -> BaseCopy:
        assert not isinstance(target.layer, Linear)
        weight, rows = target.layer.weight, target.layer.share
        if tuple(stored.shape) != (whole := (rows.whole, weight.shape[1])):
            raise RequestError(
                f"{name} has the shape {tuple(stored.shape)}, and the model's is "
                f"{whole}. An adapter can't bring added tokens."
            )
        if not isinstance(weight, Tensor):
            raise RequestError(
                f"{name} can't be compared with the model's, which is quantized. If it wasn't "
                "trained, save the adapter with save_embedding_layers=False."
            )
        return BaseCopy(name, _as_bytes(rows.take(stored, 0).to(self.dtype, copy=True)), weight)

    def _pair(
        self, config: Config, target: Target, halves: dict[str, tuple[str, Tensor]]
    ) -> tuple[Tensor, Tensor, float]:
        module, _ = next(iter(halves.values()))
        if len(halves) < 2:
            raise RequestError(f"{module} has only one of its two matrices.")
        if not target.allowed:
            raise RequestError(f"It changes {module}. Add that to lora_target_modules.")
        a, b, rank = halves["A"][1], halves["B"][1], config.rank(module)
        found = tuple(a.shape), tuple(b.shape)
        needed = (rank, target.input_share.whole), (target.output_share.whole, rank)
        if found != needed:
            raise RequestError(
                f"The matrices of {module} have the shapes {found}, but its config and this model "
                f"imply {needed}. Check that it was made for this model, without added tokens."
            )
        if rank > self.max_rank:
            raise RequestError(
                f"{module} has the rank {rank}. Raise max_lora_rank, which is {self.max_rank}."
            )
        return a, b.T, config.scale(module)

    def _pack(self, pairs: dict[Target, tuple[Tensor, Tensor, float]]) -> Contents:
        size = sum(
            padded(len(a) * target.inputs) + padded(len(a) * target.outputs)
            for target, (a, _, _) in pairs.items()
        )
        digest = hashlib.sha256()
        # A stage that it leaves alone must still write its table to a slot.
        flat = torch.zeros(size or padded(1), dtype=self.dtype)
        table, end = np.zeros((len(self.targets.all), 3), np.int64), 0
        for target, (a, b, scale) in pairs.items():
            table[target.index, 2] = len(a)
            halves = a.detach(), b.detach().float() * scale
            for column, share in enumerate((target.input_share, target.output_share)):
                matrix = share.take(halves[column], 1)
                if not share.is_whole:  # It names cached KV, which other ranks' shares change too.
                    digest.update(_as_bytes(halves[column].to(self.dtype)).data)
                flat[end : end + matrix.numel()].view(matrix.shape).copy_(matrix)
                table[target.index, column] = end
                end += padded(matrix.numel())
        if not flat.isfinite().all():
            raise RequestError(f"Some of its weights are not finite in {self.dtype}.")
        data = _as_bytes(flat)
        digest.update(table.data)
        digest.update(data.data)
        return Contents(data, table, digest.hexdigest())


def _is_untrained(name: str, tensors: dict[str, Tensor]) -> bool:
    """B starts as zeros. In a vision tower it stays so when the training has only text."""
    b = tensors.get(name.replace(".lora_A.", ".lora_B.")) if name.endswith(_MATRICES) else None
    return b is not None and not b.any()


def _as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    return tensor.detach().flatten().view(torch.uint8).numpy()


def _listing(label: str, names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f" {label}: {', '.join(list(names)[:_NAMES_SHOWN])}{more}." if names else ""
