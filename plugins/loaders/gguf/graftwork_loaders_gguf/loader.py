"""The loader. It imports torch only for the weights, as a front end reads just the config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftwork.api import Loader, ModelConfig, PoolingConfig, PoolingMode, WeightRequest
from graftwork_loaders_gguf.config import architecture_of, read_values
from graftwork_loaders_gguf.metadata import Metadata
from graftwork_loaders_gguf.paths import is_model
from graftwork_loaders_gguf.reader import File
from graftwork_loaders_gguf.splits import read_all
from graftwork_loaders_gguf.tensors import Restored, restore
from graftwork_loaders_gguf.vocabulary import end_ids
from graftwork_loaders_standard.config import describe
from graftwork_loaders_standard.files import Files

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLE_BYTES = 256
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_POOLING: dict[int, tuple[PoolingMode, ...]] = {0: (), 1: ("mean",), 2: ("cls",), 3: ("lasttoken",)}


class _Alone(Files):
    """Whatever lies beside a GGUF file may be another model's."""

    def has(self, name: str) -> bool:
        return False

    def fetch(self, name: str) -> Path:
        raise FileNotFoundError(name)


class GGUFLoader(Loader):
    def has_weights(self) -> bool:
        return is_model(self.context.source.path)

    def config(self) -> ModelConfig:
        values = self._values | {"dtype": self._dtype(), "eos_token_id": end_ids(self._file)}
        # With the types, an update from a file whose blocks mean something else is refused.
        types = {name: t.raw.type.name for name, t in self._tensors.items() if t.raw.is_quantized}
        return replace(
            describe({**values, **self.context.config_overrides}, self._file.path, _Alone()),
            sampling_defaults=self._sampling_defaults(),
            quantization={"quant_method": "gguf", "types": types} if types else {},
            stored_tensors=lambda: {name: t.stored for name, t in self._tensors.items()},
            pooling=self._pooling,
        )

    def fingerprints(self) -> Mapping[str, str]:
        """One for all the splits, from the start of each tensor."""
        starts = b"".join(bytes(t.data[:_SAMPLE_BYTES]) for t in self._file.tensors.values())
        return {"*.gguf": f"tensors with the fingerprint {sha256(starts).hexdigest()[:12]}"}

    def weights(self, request: WeightRequest) -> Iterator[tuple[str, Tensor]]:
        # Each is briefly held twice, so the largest come while most of the memory is untouched.
        for name, tensor in sorted(self._tensors.items(), key=lambda pair: -len(pair[1].raw.data)):
            yield name, tensor.read()

    @cached_property
    def _file(self) -> File:
        return read_all(self.context.source)

    @cached_property
    def _values(self) -> dict[str, Any]:
        return read_values(self._file)

    @cached_property
    def _tensors(self) -> dict[str, Restored]:
        return dict(restore(self._file, self._values))

    def _dtype(self) -> str:
        types = {tensor.type.name for tensor in self._file.tensors.values()} - {"float32"}
        # Gemma's activations overflow float16.
        if types == {"float16"} and not self._values["model_type"].startswith("gemma"):
            return "float16"
        return "bfloat16" if types else "float32"

    def _sampling_defaults(self) -> dict[str, float]:
        keys = Metadata(self._file, "general.sampling")
        stated = {name: keys.get(key, int | float) for key, name in _SAMPLING.items()}
        if stated["top_k"] == 0:  # How llama.cpp spells "off".
            stated["top_k"] = -1
        return {name: round(value, 6) for name, value in stated.items() if value is not None}

    def _pooling(self) -> PoolingConfig:
        keys = Metadata(self._file, architecture_of(self._file))
        if (kind := keys.get("pooling_type", int, 0)) not in _POOLING:
            raise keys.refusal("pooling_type", f"is {kind}, which is not supported")
        return PoolingConfig(modes=_POOLING[kind])
