import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from examples.plugins import blend
from graftwork import testing
from graftwork.api import ConfigurationError
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import GREEDY, PROMPT, small_engine
from tests.support.reference import LOGPROBS, Reference


@pytest.mark.full
class TestBlend(testing.LoaderContract):
    provider = "blend"
    plugins = [blend]

    def save(self, directory, config, tensors):
        for part, scale in (("double", 2), ("single", 1)):
            (directory / part).mkdir()
            scaled = {name: tensor * scale for name, tensor in tensors.items()}
            save_file(scaled, directory / part / "model.safetensors")
        (directory / "config.json").write_text(json.dumps(config))
        (directory / "blend.json").write_text('{"double": 1, "single": -1}')
        return directory


@pytest.fixture
def blended(tiny_llama, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "mix", ignore=shutil.ignore_patterns("model*"))

    def start(recipe):
        Path(path, "blend.json").write_text(json.dumps(recipe))
        return small_engine(path, plugins=[blend])

    return start


@pytest.mark.full
def test_it_serves_the_weighted_sum(tiny_llama, tmp_path, blended):
    reference, other = Reference(tiny_llama), write_checkpoint(tmp_path / "other", seed=1)
    pairs = zip(reference.model.parameters(), Reference(other).model.parameters(), strict=True)
    for ours, theirs in pairs:
        ours.data.lerp_(theirs.data, 0.3)
    with blended({tiny_llama: 0.7, "../other": 0.3}) as engine:
        reference.assert_matches(PROMPT, engine.generate(None, GREEDY, PROMPT, **LOGPROBS))


@pytest.mark.full
def test_mistakes_are_named(tiny_llama, tmp_path, blended):
    write_checkpoint(tmp_path / "wider", tokenizer=False, intermediate_size=128)
    for recipe, message in [
        ({tiny_llama: 0.5, "../wider": 0.5}, "wider differ in model.layers.0.mlp"),
        ({"../absent": 1}, "absent has no model.safetensors"),
        ({tiny_llama: "half"}, "must map directories to factors"),
        ({}, "is empty"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            blended(recipe)
