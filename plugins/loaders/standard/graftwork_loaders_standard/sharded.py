"""The `sharded_state` format: a model's weights as it holds them, with a folder for each rank.

Every later release must open version 1. A change that a reader can't ignore takes a new version.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from graftwork.api import (
    ConfigurationError,
    ModelConfig,
    PoolingConfig,
    Prepared,
    StoredTensor,
    WeightRequest,
)
from graftwork_loaders_standard.files import check_inside, read_json
from graftwork_loaders_standard.loaders import SafetensorsLoader

if TYPE_CHECKING:
    import torch

MANIFEST = "sharded_state.json"
VERSION = 1


class Manifest(msgspec.Struct, kw_only=True):
    version: int = VERSION
    ranks: Annotated[list[list[str]], msgspec.Meta(min_length=1)]
    """Each rank's safetensors files, stage by stage."""
    pp_size: Annotated[int, msgspec.Meta(ge=1)] = 1
    model_impl: str
    quantization: str | None = None
    quantization_options: dict[str, Any] = {}
    source_quantization: dict[str, Any] = {}
    """This and the next describe the original checkpoint, which decides the model's layout."""
    source_tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    pooling: PoolingConfig | None = None


class ShardedStateLoader(SafetensorsLoader):
    _read_ranks = slice(None)

    def has_weights(self) -> bool:
        return self.files.has(MANIFEST)

    def config(self) -> ModelConfig:
        config, manifest = super().config(), self._manifest
        prepared = Prepared(
            model_impl=manifest.model_impl,
            quantization=manifest.quantization,
            quantization_options=manifest.quantization_options,
            tp_size=len(manifest.ranks) // manifest.pp_size,
            pp_size=manifest.pp_size,
        )
        pooling = manifest.pooling
        return replace(
            config,
            prepared=prepared,
            quantization=manifest.source_quantization,
            pooling=(lambda: pooling) if pooling else config.pooling,
        )

    def shard_names(self) -> list[str]:
        names = [name for own in self._manifest.ranks[self._read_ranks] for name in own]
        return check_inside(names, self._where)

    def weights(self, request: WeightRequest) -> Iterator[tuple[str, torch.Tensor]]:
        self._read_ranks = slice(request.rank, request.rank + 1)
        return self.tensors()

    def _stored_tensors(self) -> Mapping[str, StoredTensor]:
        listed = self._manifest.source_tensors.items()
        return {name: StoredTensor(shape, dtype) for name, (dtype, shape) in listed}

    @property
    def _where(self) -> str:
        return f"{self.context.source.path}/{MANIFEST}"

    @cached_property
    def _manifest(self) -> Manifest:
        if not self.has_weights():
            raise ConfigurationError(
                f"{self._where} is missing. Write this format with `graftwork shard`: "
                "other engines' sharded states can't be read."
            )
        values = read_json(self.files.fetch(MANIFEST))
        if (version := values.get("version")) != VERSION:
            raise ConfigurationError(
                f"{self._where} has version {version!r}, and this release reads {VERSION}. "
                "Upgrade Graftwork, or run `graftwork shard` again."
            )
        try:
            manifest = msgspec.convert(values, Manifest)
        except msgspec.ValidationError as error:
            raise ConfigurationError(f"{self._where} is not valid: {error}.") from None
        if len(manifest.ranks) % manifest.pp_size:
            raise ConfigurationError(f"{self._where} is not valid: a stage lacks some ranks.")
        return manifest
