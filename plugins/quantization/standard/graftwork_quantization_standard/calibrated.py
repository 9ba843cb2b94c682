"""The loader that ModelOpt's AWQ recipes select. It has a checkpoint calibrated once, and kept."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from graftwork.api import ConfigurationError, Loader, ModelConfig, StoredTensor, WeightRequest
from graftwork_loaders_standard.loaders import FileLoader, SafetensorsLoader, TorchLoader
from graftwork_loaders_standard.local import LocalShard
from graftwork_loaders_standard.ranges import list_extents
from graftwork_quantization_standard import AWQ_RECIPES
from graftwork_quantization_standard.exports import Export

if TYPE_CHECKING:
    from torch import Tensor

_LIBRARIES = ("modelopt", "transformers", "accelerate")
_INSTALL = "pip install 'nvidia-modelopt==0.49.*' transformers accelerate requests"


class CalibratedLoader(Loader):
    """A checkpoint that is already quantized passes through."""

    def has_weights(self) -> bool:
        return self._inner.has_weights()

    def config(self) -> ModelConfig:
        if self._original.quantization:
            return self._original
        if not self._original.architecture.endswith("ForCausalLM"):
            raise ConfigurationError(
                f"modelopt_quant={self._recipe} calibrates on text that the model writes, so it "
                f"can't take a {self._original.architecture}. Use fp8 or nvfp4, or serve a "
                "checkpoint that was quantized ahead of time."
            )
        if not all(map(find_spec, _LIBRARIES)):
            raise ConfigurationError(
                f"modelopt_quant={self._recipe} needs calibration by NVIDIA's ModelOpt. Run "
                f"`{_INSTALL}`, or serve a checkpoint that was quantized ahead of time."
            )
        settings = {"quant_method": "modelopt", "quant_algo": AWQ_RECIPES[self._recipe]}
        return replace(self._original, quantization=settings, stored_tensors=self._stored_tensors)

    def fingerprints(self) -> Mapping[str, str]:
        if self._original.quantization:
            return self._inner.fingerprints()
        # Machines may calibrate alike or not, and ranks must share one result.
        return {"that calibration made": self._export.fingerprint()}

    def weights(self, request: WeightRequest) -> Iterator[tuple[str, Tensor]]:
        return self._inner.weights(request) if self._original.quantization else self._tensors()

    def _stored_tensors(self) -> Mapping[str, StoredTensor]:
        with _reading(self._export.path) as path:
            return {extent.name: extent.tensor for extent in list_extents(LocalShard(path))}

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        with _reading(self._export.path) as path:
            yield from SafetensorsLoader(self.context).read(path)

    @cached_property
    def _inner(self) -> FileLoader:
        loaders = SafetensorsLoader(self.context), TorchLoader(self.context)
        return next((loader for loader in loaders if loader.has_weights()), loaders[0])

    @cached_property
    def _original(self) -> ModelConfig:
        return self._inner.config()

    @property
    def _recipe(self) -> str:
        if (recipe := self.context.options.modelopt_quant) not in AWQ_RECIPES:
            raise ConfigurationError(
                f"load_format=modelopt needs a modelopt_quant of {', '.join(AWQ_RECIPES)}."
            )
        return str(recipe)

    @cached_property
    def _export(self) -> Export:
        return Export(self._inner, self._original, self._recipe)


@contextmanager
def _reading(export: Path) -> Iterator[Path]:
    try:
        yield export
    except ConfigurationError as error:
        raise ConfigurationError(
            f"{export} is damaged or can't be read. Remove its directory, to calibrate again."
        ) from error
