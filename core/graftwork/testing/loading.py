"""The suite for loaders."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch

from graftwork.api import ConfigurationError, Loader, LoaderContext, Source, WeightRequest
from graftwork.testing.base import Contract

_CONFIG = {
    "architectures": ["ExampleForCausalLM"],
    "vocab_size": 96,
    "hidden_size": 32,
    "max_position_embeddings": 200,
    "eos_token_id": 7,
}
_SHAPES = {
    "model.embed_tokens.weight": (96, 32),
    "model.norm.weight": (32,),
    "lm_head.weight": (96, 32),
}
_REQUEST = WeightRequest(shapes=_SHAPES, dtype=torch.float32, device=torch.device("cpu"))


class LoaderContract(Contract):
    """Also override `save`."""

    kind = "loader"
    reads_weights: ClassVar[bool] = True
    """False for a loader that makes its tensors up."""

    def save(
        self, directory: Path, config: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
    ) -> Path:
        """Write a checkpoint in the loader's format, and return the path that a user would give."""
        raise NotImplementedError(f"{type(self).__name__} must override save()")

    @pytest.fixture
    def tensors(self) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return {name: torch.randn(shape, generator=generator) for name, shape in _SHAPES.items()}

    @pytest.fixture
    def checkpoint(self, tmp_path: Path, tensors: dict[str, torch.Tensor]) -> Path:
        return self.save(tmp_path, _CONFIG, tensors)

    def loader(self, path: Path, **fields: Any) -> Loader:
        """`fields` are those of its context."""
        loader: Loader = self.build(LoaderContext(source=Source(path=str(path)), **fields))
        return loader

    def load(self, path: Path, **fields: Any) -> dict[str, torch.Tensor]:
        weights = self.loader(path, **fields).weights(_REQUEST)
        pairs = [(name, tensor.to("cpu", torch.float32, copy=True)) for name, tensor in weights]
        assert len(dict(pairs)) == len(pairs), "a tensor came twice"
        return dict(pairs)

    def test_describes_the_model(self, checkpoint: Path) -> None:
        config = self.loader(checkpoint).config()
        assert config.architecture == "ExampleForCausalLM"
        assert (config.vocab_size, config.max_length, config.eos_token_ids) == (96, 200, (7,))
        assert config.values["hidden_size"] == 32

    def test_fingerprints_if_any_follow_the_weights_and_not_the_path(
        self, tmp_path: Path, tensors: dict[str, torch.Tensor]
    ) -> None:
        others = {name: tensor + 1 for name, tensor in tensors.items()}
        found = []
        for name, held in (("one", tensors), ("same", tensors), ("other", others)):
            (tmp_path / name).mkdir()
            found.append(self.loader(self.save(tmp_path / name, _CONFIG, held)).fingerprints())
        assert found[0] == found[1]
        assert found[0] != found[2] or not found[0]

    def test_overrides_apply_before_anything_is_derived(self, checkpoint: Path) -> None:
        overrides = {"max_position_embeddings": 50, "hidden_size": 8}
        config = self.loader(checkpoint, config_overrides=overrides).config()
        assert (config.max_length, config.values["hidden_size"]) == (50, 8)
        assert config.eos_token_ids == (7,)
        assert self.loader(checkpoint).config().max_length == 200

    def test_recognizes_its_format(self, checkpoint: Path) -> None:
        assert self.loader(checkpoint).has_weights()

    def test_yields_each_tensor_once(
        self, checkpoint: Path, tensors: dict[str, torch.Tensor]
    ) -> None:
        loaded = self.load(checkpoint)
        assert {name: tuple(tensor.shape) for name, tensor in loaded.items()} == _SHAPES
        assert all(tensor.isfinite().all() and tensor.any() for tensor in loaded.values())
        if self.reads_weights:
            torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)

    def test_equal_seeds_give_equal_weights(self, checkpoint: Path) -> None:
        first, second = self.load(checkpoint, seed=3), self.load(checkpoint, seed=3)
        torch.testing.assert_close(first, second, rtol=0, atol=0)

    def test_leaves_the_callers_random_state_alone(self, checkpoint: Path) -> None:
        state = torch.get_rng_state()
        self.load(checkpoint)
        assert torch.equal(torch.get_rng_state(), state)

    def test_yields_tensors_that_nobody_asked_for(
        self, tmp_path: Path, tensors: dict[str, torch.Tensor]
    ) -> None:
        path = self.save(tmp_path, _CONFIG, {**tensors, "lm_head.bias": torch.ones(96)})
        assert ("lm_head.bias" in self.load(path)) == self.reads_weights

    def test_names_a_missing_path(self, tmp_path: Path) -> None:
        with pytest.raises(ConfigurationError, match="mistyped"):
            self.loader(tmp_path / "mistyped").config()

    def test_names_a_truncated_file(self, checkpoint: Path, tmp_path: Path) -> None:
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        largest = max(files, key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
        with pytest.raises(ConfigurationError, match=re.escape(largest.name)):
            _ = self.loader(checkpoint).config(), self.load(checkpoint)
