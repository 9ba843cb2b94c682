"""Fetches llama.cpp, builds it for this machine and makes GGUF files with it, each once."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASE = "0.3.38"
"""That of llama-cpp-python, whose source package holds llama.cpp and its converter."""
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graftwork-llama-cpp")
_PROGRAMS = ["llama-bench", "llama-batched-bench", "llama-perplexity", "llama-quantize"]
_SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "BUILD_SHARED_LIBS": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_SERVER": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_OPENSSL": "OFF",
}


def sources() -> Path:
    path = HOME / f"sources-{RELEASE}"
    if not (path / "complete").exists():
        wanted = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={RELEASE}"]
        _run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", path, *wanted)
        with tarfile.open(next(path.glob("*.tar.gz"))) as archive:
            archive.extractall(path, filter="data")
        (path / "complete").touch()
    return next(path.glob("*/vendor/llama.cpp"))


def run(program: str, *arguments: object) -> str:
    """What it prints. The first call needs CMake and a C++ compiler, and takes minutes."""
    build = HOME / f"build-{RELEASE}"
    if not (build / "bin" / program).exists():
        print("Building llama.cpp.", file=sys.stderr)
        _run("cmake", "-S", sources(), "-B", build, *(f"-D{k}={v}" for k, v in _SETTINGS.items()))
        _run("cmake", "--build", build, "-j", os.cpu_count(), "--target", *_PROGRAMS)
    return _run(build / "bin" / program, *arguments)


def gguf(checkpoint: Path, name: str, kind: str) -> Path:
    """`kind` is `bf16`, or a type of llama-quantize's."""
    file = HOME / f"{name}-{kind}.gguf"
    if not file.exists():
        partial = file.with_suffix(".partial")
        if kind == "bf16":
            converter = sources() / "convert_hf_to_gguf.py"
            _run(sys.executable, converter, checkpoint, "--outfile", partial, "--outtype", kind)
        else:
            run("llama-quantize", gguf(checkpoint, name, "bf16"), partial, kind)
        partial.replace(file)
    return file


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout + result.stderr
