import pytest

from tests.support.adapters import write_mixed
from tests.support.reference import Reference


@pytest.fixture(scope="package")
def mixed(tiny_llama, tmp_path_factory):
    """PEFT's models for adapters of the tiny Llama, by name. Don't alter their files."""
    return write_mixed(Reference(tiny_llama), tmp_path_factory.mktemp("adapters"))
