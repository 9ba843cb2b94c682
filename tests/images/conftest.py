import functools

import pytest

from tests.support.vision import VisionReference, write_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Maps a `model_type` to its checkpoint. Don't alter it."""
    return functools.cache(lambda name: write_vision_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def vision_reference(vision_model):
    return functools.cache(lambda name: VisionReference(vision_model(name)))
