"""An HTTP server on a thread, for the tests' stand-ins."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving(handler, address="127.0.0.1", **attributes):
    """The server has its `url`, and the `attributes`."""
    with _Server((address, 0), handler) as server:
        vars(server).update(attributes, url=f"http://{address}:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
