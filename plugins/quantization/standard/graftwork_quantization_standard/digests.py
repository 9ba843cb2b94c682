"""Hashes of whole files, each noted so that it is computed again only once its file changes."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from graftwork_loaders_standard.files import changed, unreadable
from graftwork_loaders_standard.fingerprints import fingerprint_file

_SETTLED_SECONDS = 3
"""Some file systems count time in twos of seconds, and so don't show a write soon after another."""


def file_digest(path: Path, notes: Path) -> str:
    """`notes` is a directory. If it can't be written to, the file is read every time."""
    note = notes / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    try:
        began, version = time.time(), _version(path)
        with suppress(OSError, UnicodeError):
            if noted := re.fullmatch(re.escape(version) + "\n([0-9a-f]{64})", note.read_text()):
                return noted[1]
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        is_settled = path.stat().st_ctime < began - _SETTLED_SECONDS
        if _version(path) != version:
            raise changed(str(path))
    except OSError as error:
        raise unreadable(path, error) from error
    if is_settled:
        with suppress(OSError):
            notes.mkdir(parents=True, exist_ok=True)
            note.write_text(f"{version}\n{digest}")
    return digest


def _version(path: Path) -> str:
    """No program can set a ctime back. The samples are for disk images, which may fix all times."""
    status = path.stat()
    return f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns} {fingerprint_file(path)}"
