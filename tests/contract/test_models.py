import pytest

from graftwork.testing.models import ModelContract
from tests.support.reference import Reference
from tests.support.variants import ALL


def variants_of(provider):
    return pytest.mark.parametrize("name", [name for name in ALL if name.startswith(provider)])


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
