"""Directories that the user gives the engine to write to."""

import tempfile
from pathlib import Path

from graftwork.api import ConfigurationError


def writable_directory(path: str | Path, keyword: str) -> Path:
    """Create it if need be, and find out now whether writing will work later."""
    directory = Path(path).expanduser().absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except (OSError, ValueError) as error:
        raise ConfigurationError(
            f"{keyword} must be a directory that can be written to: {error}"
        ) from None
    return directory
