"""Serves a directory on loopback with byte ranges, and fails as the test tells it to."""

import contextlib
import threading
from pathlib import Path
from urllib.parse import unquote

from tests.support.loopback import QuietHandler, serving


@contextlib.contextmanager
def file_server(root):
    """`server.fault(request)` may give a status, `break`, `stall` or `no ranges`."""

    class Handler(QuietHandler):
        def do_GET(self):
            file = Path(root, unquote(self.path.partition("?")[0]).lstrip("/"))
            fault = server.fault(self) or (None if file.is_file() else 404)
            if isinstance(fault, int):
                self.send_error(fault)
                return
            status, wanted = file.stat(), fault != "no ranges" and self.headers["Range"]
            start, last = map(int, wanted[6:].split("-")) if wanted else (0, status.st_size - 1)
            length = min(last + 1, status.st_size) - start
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", length)
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
            self.end_headers()
            if fault == "stall":
                ended.wait()
            elif self.command == "GET":
                with file.open("rb") as data, contextlib.suppress(ConnectionError):
                    data.seek(start)
                    self.wfile.write(data.read(length // 2 if fault == "break" else length))

        do_HEAD = do_GET

    ended = threading.Event()
    with serving(Handler, fault=lambda request: None) as server:
        try:
            yield server
        finally:
            ended.set()
