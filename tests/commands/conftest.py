import io
import sys
from typing import NamedTuple

import pytest

from graftwork.cli import main
from tests.support.servers import serve_here


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def graftwork(capsys, monkeypatch):
    """Runs a command line in this process."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        return Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model_flags(tiny_llama):
    return ["--model", tiny_llama, "--device=cpu", "--in-process", "--max-total-tokens=4096"]


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serve_here(tiny_llama, max_total_tokens=4096) as caller:
        yield caller
