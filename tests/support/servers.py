"""Runs `graftwork serve` on loopback, as a user would."""

import contextlib
import json
import re
import socket
import subprocess
import sys

import httpx
import openai
import psutil

from graftwork import Engine
from graftwork_server.api import RoutesContext
from graftwork_server.app import create_app
from graftwork_server.listener import Listener
from graftwork_server.options import ServerOptions
from graftwork_server.service import Service
from tests.support.engines import wait_until

READY = "The server is fired up and ready to roll!"


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def read_events(text):
    """The events of a whole stream, whose framing is checked."""
    *frames, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(frame.startswith("data: ") and len(frame.splitlines()) == 1 for frame in frames)
    return [strict_json(frame.removeprefix("data: ")) for frame in frames]


class Caller:
    """The clients of a server on loopback."""

    def __init__(self):
        self._cleanup = contextlib.ExitStack()

    def open(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = self._cleanup.enter_context(
            httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        )
        self.openai = self._cleanup.enter_context(
            openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        )
        return self

    def close(self):
        self._cleanup.close()

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body))

    def call(self, path, **body):
        """The answer to a valid request: an object, or a stream's events."""
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return read_events(response.text) if body.get("stream") else strict_json(response.text)

    def send(self, path, **body):
        """Send a request and leave its answer unread. Closing the socket disconnects."""
        content = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall((head + content).encode())
        return connection

    def state(self):
        return self.http.get("/server_info").json()["internal_states"][0]

    def wait_for_requests(self, running, waiting=0):
        def reached():
            state = self.state()
            counts = state["num_running_reqs"], state["num_waiting_reqs"]
            return state if counts == (running, waiting) else None

        return wait_until(reached)


@contextlib.contextmanager
def serve_here(model, middleware=None, server_options=None, routes=(), **options):
    """The same app on a thread of this process, which starts in a fraction of the time."""
    engine = Engine(model_path=model, device="cpu", in_process=True, **options)
    with engine, Listener("127.0.0.1", 0) as listener:
        service = Service(ServerOptions(**server_options or {}))
        service.attach(engine)
        built = {kind.__name__: kind(RoutesContext(service=service)) for kind in routes}
        app = create_app(service, built or None)
        if middleware:
            app.middleware("http")(middleware)
        listener.start(app, "error")
        with contextlib.closing(Caller()) as caller:
            yield caller.open(listener.port)


class Server(Caller):
    def __init__(self, folder, model, *flags):
        """Without a model, `flags` is all that follows `graftwork`."""
        super().__init__()
        self._log = folder / "server.log"
        serve = ["serve", "--model", model, "--port", "0", "--device", "cpu"] if model else []
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "graftwork", *serve, *flags],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def connect(self):
        """Wait until it listens, which is before the model has loaded."""
        return self.open(int(self._wait_for_log(r"http://127\.0\.0\.1:(\d+)")[1]))

    def ready(self):
        self._wait_for_log(READY)
        return self.connect()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def _wait_for_log(self, pattern):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return wait_until(found, 240)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
