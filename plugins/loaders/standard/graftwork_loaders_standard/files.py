"""A checkpoint's files by name, whether they are in a directory or on the Hub."""

import json
import logging
import os
from abc import ABC, abstractmethod
from pathlib import Path, PurePath
from typing import Any

from graftwork.api import ConfigurationError, Source

logger = logging.getLogger("graftwork")

CONFIG = "config.json"
LFS_POINTER = b"version https://git-lfs"


class Files(ABC):
    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the checkpoint has this file. Downloads nothing."""

    @abstractmethod
    def fetch(self, name: str) -> Path:
        """Where the file is on this machine, once it is."""


class Directory(Files):
    def __init__(self, root: Path) -> None:
        self._root = root

    def has(self, name: str) -> bool:
        return os.path.isfile(self._root / name)  # Unlike `Path`'s, it takes any name.

    def fetch(self, name: str) -> Path:
        if not self.has(name):
            raise ConfigurationError(
                f"{self._root / name} is missing. Check the path, or copy the checkpoint again."
            )
        return self._root / name


def open_files(source: Source) -> Files:
    path = Path(source.path).expanduser()
    if not source.path:
        raise ConfigurationError("Set model_path to a checkpoint directory or a Hub id.")
    if path.is_dir():
        if source.revision:
            logger.warning("revision has no effect on the directory %s.", path)
        return Directory(path)
    if path.exists():
        raise ConfigurationError(f"{path} is a file. Give the directory that holds {CONFIG}.")
    if "://" in source.path:
        raise ConfigurationError(
            f"{source.path} is a URL, which only the remote loader reads. Leave load_format "
            "unset, and install graftwork-loaders-remote."
        )
    # Only now, as the Hub's client is slow to import.
    from graftwork_loaders_standard.hub import Repository

    return Repository(source)


def read_any_json(path: Path) -> Any:
    try:
        value = json.loads(path.read_bytes())
        json.dumps(value, ensure_ascii=False).encode()  # An escape may spell half a character.
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable(path, error) from error
    return value


def read_json(path: Path) -> dict[str, Any]:
    value = read_any_json(path)
    if not isinstance(value, dict):
        raise ConfigurationError(f"{path} must hold a JSON object.")
    return value


def unreadable(path: Path, error: Exception) -> ConfigurationError:
    """Explain why a file could not be parsed."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as failure:
        return ConfigurationError(f"{path} can't be opened: {failure.strerror}.")
    return damaged(str(path), start, error)


class DamagedFileError(ConfigurationError):
    """The fault is in the file's bytes, and not in the system that reads them."""


def damaged(path: str, opening: bytes, error: object) -> DamagedFileError:
    if opening == LFS_POINTER:
        return DamagedFileError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
        )
    return DamagedFileError(
        f"{path} is damaged or cut short: {error}. Repair it, or download it again."
    )


def changed(path: str) -> ConfigurationError:
    return ConfigurationError(f"{path} changed while it was read. Load it once it is complete.")


def check_inside(names: list[str], listing: object) -> list[str]:
    for name in names:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ConfigurationError(f"{listing} lists {name!r}, which is outside the checkpoint.")
    return names
