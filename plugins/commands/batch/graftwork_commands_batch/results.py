"""The file of results, which is also the only record of progress.

Rows are only ever appended, and each says which line of which input it answers. So whenever a run
is killed, the file is whole rows and at most the start of another, which the next run drops.
"""

import codecs
import fcntl
import os
import stat
import time
from pathlib import Path
from typing import Any, Self

import msgspec

from graftwork.api import ConfigurationError, EngineError
from graftwork_commands_batch.inputs import BadLine, Request

VERSION = 1
SYNC_SECONDS = 5
WAY_OUT = "Give another -o, or delete the file to start again."


class Origin(msgspec.Struct):
    """A row's `graftwork` key, which OpenAI's format lacks and its readers skip."""

    version: int
    input: str = ""
    model: str = ""
    line: int = 0


class Failure(msgspec.Struct):
    code: str
    message: str


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Row(msgspec.Struct):
    id: str
    custom_id: Any
    response: Response | None
    error: Failure | None
    graftwork: Origin


class Results:
    def __init__(self, path: str, digest: str, model: str) -> None:
        self.done: set[int] = set()
        """The input's lines that have a row."""
        self.failures: dict[int, str] = {}
        self._path, self._digest, self._model = path, digest, model
        self._synced = time.monotonic()
        self._broken: EngineError | None = None
        self._descriptor = _open_alone(path)
        try:
            self._recover()
        except BaseException:
            os.close(self._descriptor)
            raise

    def add_bad_line(self, bad: BadLine) -> None:
        self._add(bad, None, Failure(bad.code, bad.message))

    def add_response(self, request: Request, status: int, body: bytes) -> None:
        failure = None
        if status != 200:
            code = "invalid_request" if status < 500 else "server_error"
            failure = Failure(code, f"Line {request.line}: {_message(body)}")
        response = Response(status, f"req_{self._digest}_{request.line}", msgspec.Raw(body))
        self._add(request, response, failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if not self._broken:
                self._write(b"", sync=True)
        finally:
            os.close(self._descriptor)

    def _add(
        self, item: Request | BadLine, response: Response | None, error: Failure | None
    ) -> None:
        origin = Origin(VERSION, self._digest, self._model, item.line)
        row = Row(f"batch_req_{self._digest}_{item.line}", item.custom_id, response, error, origin)
        line = msgspec.json.encode(row)
        for character in "\x85\u2028\u2029":  # `str.splitlines` would cut the row at these.
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
        self._write(line + b"\n", sync=time.monotonic() > self._synced + SYNC_SECONDS)
        self._count(row)

    def _write(self, data: bytes, *, sync: bool) -> None:
        if self._broken:  # Nothing may follow part of a row.
            raise self._broken
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
            if sync:
                os.fsync(self._descriptor)
                self._synced = time.monotonic()
        except OSError as error:
            self._broken = EngineError(
                f"Can't write {self._path}: {error.strerror}. Mend that and run this again."
            )
            raise self._broken from None

    def _count(self, row: Row) -> None:
        self.done.add(row.graftwork.line)
        if row.error:
            self.failures[row.graftwork.line] = row.error.message

    def _recover(self) -> None:
        size, line = 0, b"\n"
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if text := line.removeprefix(codecs.BOM_UTF8).strip():
                    try:
                        row = msgspec.json.decode(text, type=Row)
                    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                        if not line.endswith(b"\n") and self._is_cut_row(text):
                            os.ftruncate(self._descriptor, size)
                            return
                        raise ConfigurationError(
                            f"Line {number} of {self._path} is not a result that this release of "
                            f"`graftwork batch` can go on from. {WAY_OUT}"
                        ) from None
                    self._check(row.graftwork)
                    self._count(row)
                size += len(line)
        if not line.endswith(b"\n"):
            self._write(b"\n", sync=False)

    def _is_cut_row(self, text: bytes) -> bool:
        opening = b'{"id":"batch_req_%b_' % self._digest.encode()
        # After a power cut, the end of a file may read as zeros.
        return opening.startswith(text.rstrip(b"\0")[: len(opening)])

    def _check(self, origin: Origin) -> None:
        if origin.version != VERSION:
            problem = f"has format version {origin.version}, and this release writes {VERSION}"
        elif origin.input != self._digest:
            problem = "holds the results of a different input"
        elif origin.model != self._model:
            problem = f"holds results from the model {origin.model!r}, not {self._model!r}"
        else:
            return
        raise ConfigurationError(f"{self._path} {problem}. {WAY_OUT}")


def _open_alone(path: str) -> int:
    try:
        descriptor = os.open(Path(path).expanduser(), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise ConfigurationError(f"Can't write {path}: {error.strerror}.") from None
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ConfigurationError(f"{path} must be an ordinary file, so that a run can resume.")
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise ConfigurationError(f"Another run is writing {path}. Wait for it to end.") from None
    except ConfigurationError:
        os.close(descriptor)
        raise
    except OSError:
        pass  # Some network file systems have no locks.
    return descriptor


def _message(body: bytes) -> str:
    """OpenAI's routes and /generate each have their own error bodies."""
    found = msgspec.json.decode(body)
    found = found.get("error") or found
    return str(found.get("message") if isinstance(found, dict) else found)
