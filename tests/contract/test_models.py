import dataclasses

import pytest
import torch

from graftwork.testing import Contract
from graftwork.testing.models import ModelContract
from graftwork_models_standard.architectures import Qwen2
from tests.support.reference import Reference
from tests.support.variants import ALL, FAMILIES, FAMILY_OPTIONS, HYBRIDS


def variants_of(model_type):
    return pytest.mark.parametrize("name", [n for n in ALL if n.partition("-")[0] == model_type])


class AgainstTransformers(ModelContract):
    @pytest.fixture
    def checkpoint(self, variant, name):
        return variant(name)

    @pytest.fixture
    def reference(self, checkpoint):
        return Reference(checkpoint).logits


@variants_of("llama")
class TestLlama(AgainstTransformers):
    provider = "llama"


@variants_of("mistral")
class TestMistral(AgainstTransformers):
    provider = "mistral"


@variants_of("qwen2")
class TestQwen2(AgainstTransformers):
    provider = "qwen2"


@variants_of("qwen3")
class TestQwen3(AgainstTransformers):
    provider = "qwen3"


@pytest.mark.parametrize(
    "name",
    [*FAMILIES, *HYBRIDS, *(pytest.param(name, marks=pytest.mark.full) for name in FAMILY_OPTIONS)],
)
class TestOtherFamilies(AgainstTransformers):
    @pytest.fixture(autouse=True)
    def choose_provider(self, name):
        self.provider = name.partition("-")[0].removesuffix("_text")


class ForgetsABias(Qwen2):
    def __init__(self, context):
        super().__init__(context)
        del context.weights["model.layers.0.self_attn.k_proj.bias"]


class IgnoresPositions(Qwen2):
    def forward(self, batch):
        positions = torch.arange(len(batch.positions), dtype=torch.int32)
        return super().forward(dataclasses.replace(batch, positions=positions))


class MixesInPadding(Qwen2):
    def forward(self, batch):
        hidden = super().forward(batch)
        return hidden + 0 * hidden.sum()


class WaitsForTheDevice(Qwen2):
    def forward(self, batch):
        assert batch.positions.min() >= 0
        return super().forward(batch)


@pytest.mark.parametrize(
    ("broken", "check", "fixtures"),
    [
        (ForgetsABias, "test_declares_exactly_the_stored_weights", ["model", "loader"]),
        (IgnoresPositions, "test_chunks_agree_with_the_whole", ["bench"]),
        (MixesInPadding, "test_a_padded_mixed_batch_agrees_with_its_requests_alone", ["bench"]),
        (WaitsForTheDevice, "test_never_reads_a_value_on_the_host", ["bench"]),
    ],
)
class TestTheSuiteFailsABrokenModel(Contract):
    loader, model, bench = ModelContract.loader, ModelContract.model, ModelContract.bench

    @pytest.fixture
    def checkpoint(self, variant):
        return variant("qwen2")

    def test_fails(self, request, broken, check, fixtures):
        self.build = broken
        arguments = [request.getfixturevalue(name) for name in fixtures]
        with pytest.raises(AssertionError):
            getattr(ModelContract(), check)(*arguments)
