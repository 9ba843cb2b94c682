import functools

import pytest

from graftwork.registry import Setup
from tests.gpu.checkpoints import write_sized


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    entry = Setup({}).registry.find("platform", "cuda")
    if not entry or entry.problem:
        pytest.skip(entry.problem if entry else "graftwork-hardware-cuda is not installed")


@pytest.fixture(scope="session")
def sized(tmp_path_factory):
    """Maps a name in `tests.gpu.checkpoints` to its directory."""
    return functools.cache(lambda name: write_sized(tmp_path_factory.mktemp(name), name))
