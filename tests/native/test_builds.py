"""The C code on another architecture, and under the sanitizers."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graftwork_kernels_native import compiler

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

HERE = Path(__file__).parent
# With checks inlined into the unrolled loops, each instruction set takes minutes.
QUICK_TO_COMPILE = (
    "-fno-sanitize-address-use-after-scope --param asan-instrumentation-with-call-threshold=0"
)


def output_of(*command, **keywords):
    result = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"Needs {' and '.join(missing)}.")


@pytest.mark.parametrize(
    ("cc", "emulator"),
    [("gcc", []), ("clang", []), ("aarch64-linux-gnu-gcc", ["qemu-aarch64"])],
    ids=["gcc", "clang", "aarch64"],
)
def test_the_portable_code_needs_only_a_c_library(tmp_path, cc, emulator):
    need(cc, *emulator)
    sources, program = [*compiler.SOURCES.glob("*.c"), HERE / "self_test.c"], tmp_path / "test"
    linking = ["-static", "-pthread", "-lm", "-o", program]
    output_of(cc, *compiler.FLAGS, f"-I{compiler.SOURCES}", *sources, *linking)
    assert re.fullmatch(r"0 of \d{5,} values are wrong\n", output_of(*emulator, program))


def test_the_suites_run_clean_under_address_sanitizer():
    need("gcc")
    runtimes = [
        output_of("gcc", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")
    ]
    environment = os.environ | {
        "CC": f"gcc -fsanitize=address {QUICK_TO_COMPILE}",
        "LD_PRELOAD": " ".join(map(str.strip, runtimes)),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python leaves much behind.
    }
    suites = HERE / "test_contracts.py", "-k", "not deterministic and not recurrent"
    report = output_of(sys.executable, "-m", "pytest", "-q", *suites, env=environment)
    assert re.search(r"\d{3,} passed", report)
