"""Each worker hands its tally to the others over a private socket, so any can give exact sums."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from graftwork.api import OverloadedError
from graftwork_telemetry_prometheus.tally import Row

TIMEOUT_SECONDS = 5


class Peers:
    def __init__(self, directory: Path, worker: int, rows: Callable[[], list[Row]]) -> None:
        self._path = directory / f"prom{worker}"
        self._rows = rows
        self._is_closed = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._path))
        self._listener.listen()
        threading.Thread(target=self._answer, name="graftwork-metrics", daemon=True).start()

    def rows(self) -> Iterator[Row]:
        """The others' rows. A partial sum would look like a reset of the counters, so it raises."""
        for path in set(self._path.parent.glob("prom[0-9]*")) - {self._path}:
            try:
                with socket.socket(socket.AF_UNIX) as peer, peer.makefile("rb") as answer:
                    peer.settimeout(TIMEOUT_SECONDS)
                    peer.connect(str(path))
                    yield from json.load(answer)
            except (FileNotFoundError, ConnectionRefusedError):
                continue  # That worker is gone for good.
            except (OSError, ValueError):
                raise OverloadedError("A worker has not sent its metrics. Try again.") from None

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Wakes the thread.
        self._listener.close()
        self._path.unlink(missing_ok=True)

    def _answer(self) -> None:
        while not self._is_closed:
            with suppress(OSError), self._listener.accept()[0] as peer:
                peer.settimeout(TIMEOUT_SECONDS)
                peer.sendall(json.dumps(self._rows()).encode())
