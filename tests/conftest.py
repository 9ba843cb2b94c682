import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The directory of a tiny random float32 Llama with a byte-level tokenizer. Don't alter it."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny_llama"))


@pytest.fixture(scope="session")
def smollm():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
