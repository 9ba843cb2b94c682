import functools
import logging
import shutil
import signal
import sys

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.variants import write_variant


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process that the tests start.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _same_random_tensors_every_time():
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def caplog(caplog):
    """An earlier test's engine may have left the logger at `error`."""
    logger = logging.getLogger("graftwork")
    logger.setLevel(min(logger.level, logging.WARNING))
    return caplog


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The directory of a tiny random float32 Llama with a byte-level tokenizer. Don't alter it."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny_llama"))


@pytest.fixture
def copy(tiny_llama, tmp_path):
    """That directory again, to be altered."""
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture(scope="module")
def reference(tiny_llama):
    from tests.support.reference import Reference

    return Reference(tiny_llama)


@pytest.fixture(scope="session")
def variant(tmp_path_factory):
    """Maps a name in `tests.support.variants` to its checkpoint. Don't alter that either."""
    return functools.cache(lambda name: write_variant(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def copy_of(variant, tmp_path):
    return lambda name: str(shutil.copytree(variant(name), tmp_path / name))


@pytest.fixture(scope="session")
def smollm():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
