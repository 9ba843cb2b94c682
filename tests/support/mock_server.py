"""An OpenAI-style server on loopback that says what the test tells it to."""

import contextlib
import json

from tests.support.loopback import QuietHandler, serving


def event(value):
    return b"data: %b\r\n\r\n" % json.dumps(value).encode()


@contextlib.contextmanager
def mock_server(answer):
    """`answer(body)` gives a status and pieces of bytes. The server notes each POST in `seen`."""

    class Handler(QuietHandler):
        def do_GET(self):
            self._send(200, [b'{"data": [{"id": "mock"}]}'])

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
            server.seen.append((self.path, self.headers["Authorization"], body))
            self._send(*answer(body))

        def _send(self, status, pieces):
            self.send_response(status)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                for piece in pieces:
                    self.wfile.write(piece)

    with serving(Handler, seen=[]) as server:
        yield server
