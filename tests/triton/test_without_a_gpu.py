"""Triton kernels are interpreted for their results, and compiled for GPUs that aren't here.

Each needs a process of its own, as the interpreter is switched on at import.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from tools.members import ROOT

pytest.importorskip("triton")

# One awkward shape for each provider.
QUICK = (
    "matches_the_reference and odd or 9x3x64 and (shared_pages or boundaries or phases_agree)"
    " or (extremes or broken or ignores_batch_row or masks) and 12289"
    " or recurrent_ops and narrow"
    " or e4m3 and (saturates or 9x3x64 and decode)"
    " or int4-small and (linear or experts)"
    " or own_adapter and not (SplitSums or HighTiles)"
)


def run(*arguments, **environment):
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "selection", [QUICK, pytest.param("", marks=pytest.mark.full)], ids=["quick", "all"]
)
def test_interpreted(selection):
    suites = "tests/triton/interpreted_suites.py"
    assert " passed" in run("pytest", "-q", suites, "-k", selection, TRITON_INTERPRET="1")


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_120", "gfx942"])
def test_compiles_within_the_chips_means(target):
    from tests.triton.chips import CHIPS

    chip = CHIPS[target]
    kernels = json.loads(run("tests.triton.compile_ahead", target, TRITON_INTERPRET="0"))

    def those(condition):
        return {kernel["name"] for kernel in kernels if condition(kernel)}

    assert those(bool) == all_kernels()
    assert not those(lambda kernel: kernel["shared_memory"] > chip.shared_memory)
    assert not those(lambda kernel: kernel["threads"] > 1024 or kernel["uses_fnuz"])
    assert not those(lambda kernel: kernel["chained"] != chip.chains)
    assert bool(those(lambda kernel: kernel["multiplies_fp8"])) == chip.multiplies_e4m3
    # Packed codes are read as subnormal floats.
    flushing = those(lambda kernel: kernel["flushes_subnormals"])
    assert not [name for name in flushing if re.search("mat|qkv|partial|grouped|unpack", name)]


def all_kernels():
    sources = (file.read_text() for file in ROOT.glob("plugins/*/triton/*/*.py"))
    return {name for source in sources for name in re.findall(r"^def (\w+_kernel)\(", source, re.M)}
