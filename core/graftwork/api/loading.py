"""The contract for reading a checkpoint."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftwork.api.pooling import PoolingConfig
from graftwork.api.providers import Context
from graftwork.api.urls import without_credentials

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where a model's files are."""

    path: str
    """As the user gave it: a directory, a file, a name on a hub, or a URL less its credentials."""
    secret_url: str | None = field(default=None, repr=False)
    """The whole URL, if it has a login or a query. Never show it."""
    revision: str | None = None
    download_dir: str | None = None
    trust_remote_code: bool = False

    @classmethod
    def of(cls, given: str) -> Source:
        """From a path as a user wrote it, with any credentials set apart."""
        shown = without_credentials(given)
        return cls(path=shown, secret_url=None if shown == given else given)


@dataclass(frozen=True, kw_only=True)
class LoaderContext(Context):
    source: Source
    config_overrides: Mapping[str, Any] = field(default_factory=dict)
    """Replaces keys of the model's config before anything is derived from it."""
    seed: int = 0
    cache_dir: Path | None = None
    """For what is costly to derive from a checkpoint, if the user set one. It may not exist yet."""


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    """That of the tensor which the loader yields."""
    dtype: str
    """The name of its torch dtype, or the format's own name for the blocks in its bytes."""


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """What decides the form in which a model holds its weights."""

    model_impl: str
    quantization: str | None = None
    quantization_options: Mapping[str, Any] = field(default_factory=dict)
    tp_size: int = 1
    pp_size: int = 1


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    max_length: int
    """The longest sequence that the model was made for."""
    eos_token_ids: tuple[int, ...] = ()
    dtype: str | None = None
    """The name of the torch dtype that the weights are stored in, if the checkpoint says."""
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    """The sampling parameters that the checkpoint recommends for chat."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """The whole config, for the model to read."""
    source: Source | None = None
    """Where the checkpoint is, for a model that runs the checkpoint's own code."""
    quantization: Mapping[str, Any] = field(default_factory=dict)
    """How a quantized checkpoint describes itself. Its `quant_method` chooses the provider."""
    stored_tensors: Callable[[], Mapping[str, StoredTensor]] = field(default=dict, compare=False)
    """Lists the checkpoint's tensors, and may download them. Empty if there are none to read."""
    prepared: Prepared | None = None
    """Set if the loader yields `ModelContext.weights` as these made them, with nothing to convert.

    `quantization` and `stored_tensors` then describe the checkpoint that they were made from.
    """
    pooling: Callable[[], PoolingConfig] = field(default=PoolingConfig, compare=False)
    """Reads the checkpoint's settings for `encode`. Called only if it is loaded for that."""
    read_settings: Callable[[str], Mapping[str, Any]] = field(default=lambda _: {}, compare=False)
    """Reads another of the checkpoint's JSON files by name. One that is absent is empty."""

    @property
    def classifies(self) -> bool:
        """Whether `Model.classifier` is asked for."""
        return self.architecture.endswith("ForSequenceClassification")


@dataclass(frozen=True, kw_only=True)
class WeightRequest:
    shapes: Mapping[str, tuple[int, ...]]
    """The tensors that the model needs, by checkpoint name."""
    dtype: torch.dtype
    device: torch.device
    rank: int = 0
    """Whose weights, if they are `prepared`. It counts a stage's ranks, then the next stage's."""


class Loader(ABC):
    """Problems with the files raise `ConfigurationError`, naming the file."""

    def __init__(self, context: LoaderContext) -> None:
        self.context = context

    @abstractmethod
    def has_weights(self) -> bool:
        """Whether the source holds weights in this format. `load_format=auto` asks."""

    @abstractmethod
    def config(self) -> ModelConfig:
        """Read the model's description, and none of its weights."""

    def fingerprints(self) -> Mapping[str, str]:
        """A short text for each file of weights, equal wherever the file is. May download them.

        Nodes compare these, so that they don't serve parts of different checkpoints.
        """
        return {}

    @abstractmethod
    def weights(self, request: WeightRequest) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield all the checkpoint's tensors by name, in any order, dtype and device.

        Core keeps one only until the others of its `Conversion` have come, and reports what is
        missing, misshapen or left over.
        """
