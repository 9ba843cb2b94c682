"""Tells files of weights apart without reading them whole. It is no checksum."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from graftwork_loaders_standard.files import unreadable

_SAMPLES = 64
_SAMPLE_BYTES = 4096


def fingerprint(size: int, read: Callable[[int, int], bytes]) -> str:
    """`read` takes a start and an end."""
    digest = sha256()
    for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
        digest.update(read(start, min(start + _SAMPLE_BYTES, size)))
    return f"{size} bytes with the fingerprint {digest.hexdigest()[:12]}"


def fingerprint_file(path: Path) -> str:
    def read(start: int, end: int) -> bytes:
        file.seek(start)
        return file.read(end - start)

    try:
        with path.open("rb") as file:
            return fingerprint(path.stat().st_size, read)
    except OSError as error:
        raise unreadable(path, error) from error
