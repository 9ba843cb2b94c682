"""Finds a C compiler, asks it what the processor can do, and builds the library once."""

import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from graftwork.api import ConfigurationError

logger = logging.getLogger("graftwork")

SOURCES = Path(__file__).parent / "c"
FLAGS = [
    "-std=gnu11",
    "-O2",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-fPIC",
]
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
FEATURES = {
    "avx512_bf16": (*_AVX512, "avx512bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}
"""By instruction set, best first."""

_PROBE = "#include <math.h>\n#include <sched.h>\n#include <stdatomic.h>\n"


def why_unusable() -> str | None:
    if _macros(_command()) is not None:
        return None
    return "no working C compiler was found. Install gcc or clang, or name one in CC"


def instruction_sets() -> list[str]:
    """Those that both the processor and the compiler have, best first."""
    macros = _macros(_command()) or ""
    return [
        name
        for name, features in FEATURES.items()
        if all(f"__{feature.upper()}__" in macros for feature in features)
    ]


def build(instructions: str, directory: Path) -> Path:
    """The library's file in `directory`. Processes may build it side by side."""
    command = [*_command(), *FLAGS, *(f"-m{feature}" for feature in FEATURES[instructions])]
    if "__znver" in (_macros(_command()) or ""):
        command.append("-DZEN")
    sources = [file.read_bytes() for file in sorted(SOURCES.iterdir())]
    system = platform.system(), platform.machine(), platform.libc_ver()
    digest = hashlib.sha256(repr((command, system, sources)).encode()).hexdigest()
    library = directory / f"{instructions}-{digest[:16]}.so"
    if library.exists():
        return library
    logger.info("Compiling the native kernels for %s. That happens once.", instructions)
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory) as work, ThreadPoolExecutor() as pool:
        files = sorted(SOURCES.glob("*.c"))
        list(pool.map(lambda file: _compile([*command, "-c", str(file)], work), files))
        objects = [f"{file.stem}.o" for file in files]
        _compile([*command, "-shared", *objects, "-lm", "-o", library.name], work)
        Path(work, library.name).replace(library)
    return library


def _compile(command: list[str], directory: str) -> None:
    result = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise ConfigurationError(
            f"{command[0]} can't compile the native kernels. Name another compiler in CC, or do "
            "without them: disable_plugins=['graftwork-kernels-native']. It said:\n"
            f"{result.stderr[-2000:]}"
        )


def _command() -> tuple[str, ...]:
    """With a full path, since it runs in another directory."""
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError:
        return ()
    for program, *arguments in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(program):
            return (os.path.abspath(path), *arguments)
    return ()


@cache
def _macros(command: tuple[str, ...]) -> str | None:
    """What it defines for this processor, or None if it can't even read the C library's headers."""
    if not command:
        return None
    native = ["-march=native"] if platform.machine().lower() in ("x86_64", "amd64") else []
    arguments = [*command, *native, "-dM", "-E", "-x", "c", "-"]
    try:
        result = subprocess.run(arguments, input=_PROBE, capture_output=True, text=True)
    except OSError:
        return None
    return None if result.returncode else result.stdout
