"""A loader that serves a weighted sum of checkpoints, without writing the merged one to disk.

The model's directory has the usual config and tokenizer, and in the place of weights a `blend.json`
such as `{"../chat": 0.7, "../code": 0.3}`. Factors of 1, 1 and -1 add what one fine-tune learned to
another. One tensor is in memory at a time.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from graftwork.api import ConfigurationError, Loader, ModelConfig, Provider, WeightRequest, hookimpl

RECIPE = "blend.json"


@hookimpl
def graftwork_loaders() -> Iterator[Provider]:
    # With `handles`, it is chosen for such a directory without `load_format`.
    yield Provider("blend", Blend, summary="A weighted sum of checkpoints", handles=has_recipe)


def has_recipe(path: str) -> bool:
    return Path(path, RECIPE).is_file()


class Blend(Loader):
    def has_weights(self) -> bool:
        return has_recipe(self.context.source.path)

    def config(self) -> ModelConfig:
        self._recipe()
        config: ModelConfig = self.context.build("safetensors").config()
        if config.quantization:
            raise ConfigurationError("Quantized weights can't be added up. Blend the plain ones.")
        return replace(config, stored_tensors=dict)

    def weights(self, request: WeightRequest) -> Iterator[tuple[str, torch.Tensor]]:
        recipe = self._recipe()
        with ExitStack() as files:
            parts = {directory: open_tensors(directory, files) for directory in recipe}
            check_alike(parts)
            for name in next(iter(parts.values())):
                # In float32, so that the sum is rounded only once.
                terms = (factor * parts[part][name][...].float() for part, factor in recipe.items())
                yield name, sum(terms, torch.zeros(()))

    def _recipe(self) -> dict[Path, float]:
        file = Path(self.context.source.path, RECIPE)
        try:
            factors = msgspec.json.decode(file.read_bytes(), type=dict[str, float])
        except (OSError, msgspec.DecodeError) as error:
            raise ConfigurationError(f"{file} must map directories to factors: {error}") from None
        if not factors:
            raise ConfigurationError(f"{file} is empty. List at least one directory.")
        return {file.parent / directory: factor for directory, factor in factors.items()}


def open_tensors(directory: Path, files: ExitStack) -> dict[str, Any]:
    """By name. Each is read when it is indexed."""
    tensors: dict[str, Any] = {}
    for path in sorted(directory.glob("model*.safetensors")):
        try:
            file = files.enter_context(safe_open(path, "pt"))
        except (OSError, SafetensorError) as error:
            raise ConfigurationError(f"{path} can't be read: {error}. Fetch it again.") from None
        tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    if not tensors:
        raise ConfigurationError(f"{directory} has no model.safetensors. Correct {RECIPE}.")
    return tensors


def check_alike(parts: dict[Path, dict[str, Any]]) -> None:
    layouts = {
        directory: {(name, *tensor.get_shape()) for name, tensor in tensors.items()}
        for directory, tensors in parts.items()
    }
    first, *others = layouts
    for other in others:
        if differences := layouts[first] ^ layouts[other]:
            raise ConfigurationError(
                f"{first} and {other} differ in {min(differences)[0]}. "
                "Blend only fine-tunes of one model."
            )
