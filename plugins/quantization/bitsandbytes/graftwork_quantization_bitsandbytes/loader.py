"""`load_format=bitsandbytes`, which is SGLang's way to ask for the quantization."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from graftwork.api import ConfigurationError, Loader, ModelConfig, WeightRequest

if TYPE_CHECKING:
    from torch import Tensor


class BitsAndBytesLoader(Loader):
    def has_weights(self) -> bool:
        return self._inner.has_weights()

    def config(self) -> ModelConfig:
        config = self._inner.config()
        if not config.quantization:
            # With no tensors listed, the quantization takes them all for plain.
            settings = {"quant_method": "bitsandbytes"}
            return replace(config, quantization=settings, stored_tensors=dict)
        if (method := config.quantization.get("quant_method")) != "bitsandbytes":
            raise ConfigurationError(
                f"The checkpoint is already quantized with {method}, which "
                "load_format=bitsandbytes can't read. Leave load_format unset."
            )
        return config

    def fingerprints(self) -> Mapping[str, str]:
        return self._inner.fingerprints()

    def weights(self, request: WeightRequest) -> Iterator[tuple[str, Tensor]]:
        return self._inner.weights(request)

    @cached_property
    def _inner(self) -> Loader:
        loaders: list[Loader] = [self.context.build(name) for name in ("safetensors", "pt")]
        return next((loader for loader in loaders if loader.has_weights()), loaders[0])
