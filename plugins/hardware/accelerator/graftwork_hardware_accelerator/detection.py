"""Looks for devices and for torch's support of them, without importing torch."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

ROOT = Path("/")


def hides_all(variable: str) -> bool:
    return os.environ.get(variable, "0").strip() in ("", "-1")


def torch_has(backend: str) -> bool:
    """Whether torch was built with `cuda`, `hip` or `xpu`, each a library of its own."""
    spec = find_spec("torch")
    pattern = f"lib/*torch_{backend}*"
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob(pattern)))


def device_files(pattern: str) -> list[Path]:
    """Unlike `/sys`, a container's `/dev` has only the devices that it was given."""
    return sorted((ROOT / "dev").glob(pattern))


def made_by(vendor: int, sys_class: str, files: Sequence[Path]) -> list[Path]:
    """Those of the device files that belong to this PCI vendor."""
    ids = {file: ROOT / "sys/class" / sys_class / file.name / "device/vendor" for file in files}
    return [file for file, id in ids.items() if id.exists() and int(id.read_text(), 16) == vendor]


def why_unreachable(files: Sequence[Path], what: str) -> str | None:
    if not files:
        return f"no {what} was found"
    if not any(os.access(file, os.R_OK | os.W_OK) for file in files):
        return f"this user may not open {files[0]}; join the group that owns it"
    return None
