"""llama.cpp's programs, converter and test vocabularies, which are kept for the next run."""

import shutil
import subprocess
import sys
from functools import cache

import pytest

from benchmarks.llama_cpp import sources
from tests.support.outside_tools import CACHE, run_tool

BUILD = "9222"


@cache
def programs():
    path = CACHE / f"llama.cpp-{BUILD}"
    if not (path / "complete").exists():
        if not shutil.which("micromamba"):
            pytest.skip("llama.cpp is installed with micromamba, which is not on the PATH")
        shutil.rmtree(path, ignore_errors=True)
        command = ["micromamba", "create", "-y", "-p", path, "-c", "conda-forge"]
        subprocess.run([*command, f"llama.cpp={BUILD}=cpu*"], check=True)
        (path / "complete").touch()
    return path / "bin"


def run(program, *arguments):
    return run_tool(programs() / program, *arguments, cwd=CACHE)


def convert(checkpoint, file, kind):
    converter = sources() / "convert_hf_to_gguf.py"
    run_tool(sys.executable, converter, checkpoint, "--outfile", file, "--outtype", kind, cwd=CACHE)
    return str(file)
