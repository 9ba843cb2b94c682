"""Local copies of a remote checkpoint's small files, made as they are asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from weakref import finalize

from graftwork.api import ConfigurationError
from graftwork_loaders_remote.store import AbsentError, Store
from graftwork_loaders_standard.files import Files, check_inside


class Mirror(Files):
    def __init__(self, store: Store) -> None:
        self.store = store
        self.directory = Path(mkdtemp(prefix="graftwork-"))
        finalize(self, rmtree, self.directory, ignore_errors=True)

    def has(self, name: str) -> bool:
        try:
            self.store.version(name)
        except AbsentError:
            return False
        return True

    def fetch(self, name: str) -> Path:
        check_inside([name], self.store.url)
        if not (path := self.directory / name).is_file():
            contents = self.store.read(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        return path

    @contextmanager
    def naming_the_url(self) -> Iterator[None]:
        """Errors about a copy then name its original."""
        try:
            yield
        except ConfigurationError as error:
            message = str(error).replace(str(self.directory), self.store.url)
            raise ConfigurationError(message) from None
