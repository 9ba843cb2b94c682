"""Serves a directory on loopback with byte ranges, and fails as the test tells it to."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


@contextlib.contextmanager
def file_server(root):
    """`server.fault(request)` may give a status, `break`, `stall` or `no ranges`."""

    class Handler(BaseHTTPRequestHandler):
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

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    ended = threading.Event()
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.fault = f"http://127.0.0.1:{server.server_port}", lambda request: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            ended.set()
            server.shutdown()
