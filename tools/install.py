"""Brings `.venv` up to date for serving or for development. Needs only the standard library."""

import argparse
import hashlib
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable

from tools.members import ROOT, Member, all_members, installed_with

VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
CONSTRAINTS = ROOT / "constraints.txt"
REQUIREMENTS = ROOT / "requirements-dev.txt"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def has_nvidia_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True)
    return listing.returncode == 0 and listing.stdout.startswith("GPU ")


def pip_install(arguments: list[str]) -> bool:
    print("pip install", shlex.join(arguments), flush=True)
    return subprocess.run([PYTHON, "-m", "pip", "install", *arguments], cwd=ROOT).returncode == 0


def install_cpu_torch(pip: Callable[[list[str]], bool], system: str) -> bool:
    """Whether a CPU build was found. Left to itself, pip takes gigabytes of CUDA on Linux."""
    pin = next(line for line in CONSTRAINTS.read_text().splitlines() if line.startswith("torch=="))
    if system == "darwin":
        return pip(["--no-deps", pin])
    cpu_build = ["--no-deps", f"{pin}+cpu"]
    if pip(cpu_build):
        return True
    print("pip's own sources have no CPU build of torch. Trying PyTorch's index.", flush=True)
    return pip([*cpu_build, "--index-url", TORCH_CPU_INDEX])


def install(
    purpose: str, *, gpu: bool, system: str, pip: Callable[[list[str]], bool] = pip_install
) -> bool:
    # A CUDA build of torch dictates its own Triton, so the pins go with the CPU build alone.
    pins = []
    if not gpu:
        if install_cpu_torch(pip, system):
            pins = ["-c", CONSTRAINTS.name]
        else:
            print("Found no CPU build of torch. Taking the default one, which may be large.")
    if purpose == "dev":
        wanted = ["-r", REQUIREMENTS.name]
    else:
        members = installed_with("cuda") if gpu else installed_with()
        wanted = [editable(member) for member in members]
    # One build environment for all members saves pip seconds on each.
    steps = [[*pins, "hatchling", "editables"], [*pins, "--no-build-isolation", *wanted]]
    if purpose == "dev":
        # The remaining members are there to be linted and listed, without their large libraries.
        rest = set(all_members().values()) - set(installed_with("cuda", "all"))
        steps.append([*pins, "--no-deps", "--no-build-isolation", *sorted(map(editable, rest))])
    return all(map(pip, steps))


def editable(member: Member) -> str:
    return f"--editable=./{member.path.relative_to(ROOT)}"


def fingerprint(gpu: bool) -> str:
    """Changes when anything does that an install depends on. Sources are linked, not copied."""
    projects = [ROOT, *(member.path for member in all_members().values())]
    files = [CONSTRAINTS, REQUIREMENTS, ROOT / "VERSION", ROOT / "tools" / "member_metadata.py"]
    files += [project / "pyproject.toml" for project in projects]
    contents = [(str(file), file.read_bytes()) for file in files]
    return hashlib.sha256(repr((gpu, contents)).encode()).hexdigest()


def create_venv() -> bool:
    if not PYTHON.exists():
        return subprocess.run([sys.executable, "-m", "venv", VENV]).returncode == 0
    if not (VENV / "bin" / "pip3").exists():  # uv makes environments without pip.
        return subprocess.run([PYTHON, "-m", "ensurepip"]).returncode == 0
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=["serve", "dev"])
    purpose = parser.parse_args().purpose
    gpu = has_nvidia_gpu()
    stamp, state = VENV / "graftwork-installed", fingerprint(gpu)
    if stamp.exists() and stamp.read_text() in (f"{purpose} {state}", f"dev {state}"):
        return
    stamp.unlink(missing_ok=True)
    if not (create_venv() and install(purpose, gpu=gpu, system=sys.platform)):
        sys.exit(f"The install failed; see above. To start afresh, delete {VENV}.")
    stamp.write_text(f"{purpose} {state}")


if __name__ == "__main__":
    main()
