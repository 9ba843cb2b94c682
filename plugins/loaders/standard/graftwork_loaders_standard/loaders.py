"""The loaders. They import torch only for the weights, as a front end reads just the config."""

from __future__ import annotations

import pickle
import zipfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import msgspec

from graftwork.api import ConfigurationError, Loader, ModelConfig, StoredTensor, WeightRequest
from graftwork_loaders_standard.config import read_config
from graftwork_loaders_standard.files import Files, check_inside, open_files, read_json, unreadable
from graftwork_loaders_standard.fingerprints import fingerprint_file
from graftwork_loaders_standard.local import map_tensors
from graftwork_loaders_standard.pooling import DENSE_SUFFIX, read_pooling
from graftwork_loaders_standard.quantization import packers_file

if TYPE_CHECKING:
    import torch

_PARALLEL_DOWNLOADS = 8
_DUMMY_BOUND = 1e-3


class _CheckpointLoader(Loader):
    @cached_property
    def files(self) -> Files:
        return open_files(self.context.source)

    def config(self) -> ModelConfig:
        config = read_config(self.files, self.context.config_overrides)
        return replace(
            config,
            source=self.context.source,
            stored_tensors=self._stored_tensors,
            pooling=cache(partial(read_pooling, self.files, config)),
            read_settings=lambda n: read_json(self.files.fetch(n)) if self.files.has(n) else {},
        )

    def _stored_tensors(self) -> Mapping[str, StoredTensor]:
        return {}


class FileLoader(_CheckpointLoader):
    """Reads one file, or the shards that an index lists, and so never a stray file beside them."""

    names: ClassVar[tuple[str, ...]]
    """The files that hold or list the weights. The first that exists is used."""

    @abstractmethod
    def read(self, path: Path) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors of one file."""

    def has_weights(self) -> bool:
        return self._name is not None

    def fingerprints(self) -> Mapping[str, str]:
        names = self.shard_names()
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return dict(zip(names, pool.map(self._fingerprint, names), strict=True))

    def _fingerprint(self, name: str) -> str:
        return fingerprint_file(self.files.fetch(name))

    def weights(self, request: WeightRequest) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self.tensors()
        suffix = f"{DENSE_SUFFIX}.weight"
        for folder in [name.removesuffix(suffix) for name in request.shapes if suffix in name]:
            yield from ((f"{folder}/{name}", tensor) for name, tensor in self._read_module(folder))

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Those of all the shards."""
        for path in self.shard_paths():
            yield from self.read(path)

    def _read_module(self, folder: str) -> Iterator[tuple[str, torch.Tensor]]:
        """A module of sentence-transformers, which is often in another format than the model."""
        is_safe = self.files.has(f"{folder}/{SafetensorsLoader.names[0]}")
        loader = (SafetensorsLoader if is_safe else TorchLoader)(self.context)
        return loader.read(self.files.fetch(f"{folder}/{loader.names[0]}"))

    def _stored_tensors(self) -> Mapping[str, StoredTensor]:
        # The files are mapped, so this reads no values.
        return {
            name: StoredTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for path in self.shard_paths()
            for name, tensor in self.read(path)
        }

    @cached_property
    def _name(self) -> str | None:
        usual = next(filter(self.files.has, self.names), None)
        return usual or packers_file(self.files, Path(self.names[0]).suffix)

    def shard_names(self) -> list[str]:
        if self._name is None:
            raise ConfigurationError(
                f"{self.context.source.path} has no {' or '.join(self.names)}. "
                "Download the weights, or choose another load_format."
            )
        is_index = self._name.endswith(".index.json")
        return _listed_shards(self.files.fetch(self._name)) if is_index else [self._name]

    def shard_paths(self) -> list[Path]:
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return list(pool.map(self.files.fetch, self.shard_names()))


class SafetensorsLoader(FileLoader):
    names = ("model.safetensors", "model.safetensors.index.json")

    def read(self, path: Path) -> Iterator[tuple[str, torch.Tensor]]:
        return map_tensors(path)


class TorchLoader(FileLoader):
    names = ("pytorch_model.bin", "pytorch_model.bin.index.json", "model.pt")

    def read(self, path: Path) -> Iterator[tuple[str, torch.Tensor]]:
        import torch

        # Files from before torch 1.6 are not archives, and can't be mapped.
        is_archive = zipfile.is_zipfile(path)
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
        except Exception as error:
            if not isinstance(error, pickle.UnpicklingError):
                raise unreadable(path, error) from error
            if is_archive:
                raise _not_only_tensors(path) from error
            # torch's own message advises loading without weights_only.
            raise unreadable(path, ValueError("it is not a file of tensors alone")) from error
        if not isinstance(tensors, Mapping) or not all(map(torch.is_tensor, tensors.values())):
            raise _not_only_tensors(path)
        yield from tensors.items()


class DummyLoader(_CheckpointLoader):
    def has_weights(self) -> bool:
        return True

    def weights(self, request: WeightRequest) -> Iterator[tuple[str, torch.Tensor]]:
        import torch

        generator = torch.Generator(request.device).manual_seed(self.context.seed % 2**64)
        for name, shape in request.shapes.items():
            tensor = torch.empty(shape, dtype=request.dtype, device=request.device)
            yield name, tensor.uniform_(-_DUMMY_BOUND, _DUMMY_BOUND, generator=generator)


def _listed_shards(index: Path) -> list[str]:
    try:
        weight_map = msgspec.convert(read_json(index).get("weight_map"), dict[str, str])
    except msgspec.ValidationError:
        raise ConfigurationError(f"{index} needs a weight_map from tensors to files.") from None
    return check_inside(sorted(set(weight_map.values())), index)


def _not_only_tensors(path: Path) -> ConfigurationError:
    return ConfigurationError(
        f"{path} holds more than tensors by name, and other objects are never loaded. "
        "Save the model's state_dict alone, or use safetensors."
    )
