"""Storage in a directory, which several servers may share."""

import os
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import msgspec

from graftwork.api import ConfigurationError, PageStorage, StorageContext
from graftwork_hardware_host.directories import user_cache

_OURS = re.compile(r"[0-9a-f]{64}\.kv(\.\w+\.tmp)?")
_SWEEPS_PER_FILL = 10


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    path: str = ""
    max_size_gb: Annotated[float, msgspec.Meta(gt=0, le=1e9)] = 32.0


class FileStorage(PageStorage):
    """The directory is the only index, and a file's time tells when it was last wanted."""

    def __init__(self, context: StorageContext) -> None:
        super().__init__(context)
        try:
            settings = msgspec.convert(context.settings, _Settings)
        except msgspec.ValidationError as error:
            raise ConfigurationError(
                f"The file storage takes the settings path and max_size_gb: {error}"
            ) from None
        path = settings.path or os.environ.get("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR")
        self._limit = int(settings.max_size_gb * 1e9)
        self._room = 0
        """What this server may write before it measures the directory again."""
        self._lock = threading.Lock()
        try:
            path = path or str(user_cache() / "kv")
            self._root = Path(path).expanduser().absolute()
            self._root.mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise ConfigurationError(
                f"The file storage can't use {path or '~'!r} ({error}). Give another path."
            ) from None

    def count(self, keys: Sequence[str]) -> int:
        found = list(takewhile(Path.exists, map(self._path, keys)))
        for path in reversed(found):
            with suppress(OSError):  # The directory may be read-only.
                os.utime(path)
        return len(found)

    def read(self, key: str) -> bytes | None:
        try:
            return self._path(key).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, key: str, value: bytes) -> None:
        self._reserve(len(value))
        path = self._path(key)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # There is no fsync: a page that a power cut has torn fails its checksum.
        descriptor, temporary = tempfile.mkstemp(".tmp", f"{path.name}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(value)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)

    def clear(self) -> None:
        for _, _, path in self._files():
            path.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._root / key[:2] / f"{key}.kv"

    def _reserve(self, size: int) -> None:
        if size > self._limit:
            raise OSError(f"a page of {size} bytes is larger than max_size_gb")
        with self._lock:
            if size > self._room:
                self._room = max(size, self._limit // _SWEEPS_PER_FILL)
                self._shrink_to(self._limit - self._room)
            self._room -= size

    def _shrink_to(self, limit: int) -> None:
        total = 0
        for _, size, path in sorted(self._files(), reverse=True):
            total += size
            if total > limit:
                path.unlink(missing_ok=True)

    def _files(self) -> Iterator[tuple[int, int, Path]]:
        """The time, size and path of each page, and of what a killed writer has left."""
        for path in self._root.glob("[0-9a-f][0-9a-f]/*"):
            if _OURS.fullmatch(path.name):
                with suppress(FileNotFoundError):  # Another server has removed it.
                    status = path.stat()
                    yield status.st_mtime_ns, status.st_size, path
