"""Triton kernels are interpreted for their results, and compiled for GPUs that aren't here.

Each needs a process of its own, as the interpreter is switched on at import.
"""

import os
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
@pytest.mark.parametrize("target", ["sm_90", "sm_86", "gfx942"])
def test_compiles_and_fits_in_shared_memory(target):
    from tests.triton.compile_ahead import TARGETS

    lines = run("tests.triton.compile_ahead", target, TRITON_INTERPRET="0").splitlines()
    used = [line.split() for line in lines]
    assert {"_matvec_kernel", "_causal_kernel", "shared_kernel"} <= {name for name, _ in used}
    assert [name for name, size in used if int(size) > TARGETS[target][1]] == []
