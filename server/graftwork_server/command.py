"""`graftwork serve`. The main thread owns the engine and the signals; another serves HTTP."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from graftwork import Engine
from graftwork.api import Command, EngineError

from graftwork_server.app import create_app
from graftwork_server.listener import Listener
from graftwork_server.options import ServerOptions
from graftwork_server.service import Service

logger = logging.getLogger("graftwork.server")

DRAIN_SECONDS = 5
"""How long requests in flight may go on after a signal, before they are aborted."""


class Serve(Command):
    _signalled = False

    def run(self) -> int:
        with suppress(KeyboardInterrupt), self._interruptible():
            self._serve(self.context.options)
        return 0

    def _serve(self, options: ServerOptions) -> None:
        # Listening comes first, so that a busy port is found before the model has been loaded.
        with Listener(options.host, options.port) as listener:
            service = Service(replace(options, port=listener.port))
            listener.start(create_app(service), self.context.engine_options["log_level"])
            logger.info("Listening on %s while the model loads.", listener.url)
            with Engine(**self.context.engine_options) as engine:
                service.attach(engine)
                try:
                    logger.info("The server is fired up and ready to roll!")
                    self._watch(engine, listener)
                finally:
                    _drain(engine, listener)

    def _watch(self, engine: Engine, listener: Listener) -> None:
        while not self._signalled:
            if not engine.is_alive:
                raise EngineError("The engine has stopped, so the server does too.")
            if not listener.is_serving:
                raise EngineError("The HTTP server has stopped. The log above says why.")
            time.sleep(0.1)

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Treat SIGTERM as Ctrl-C."""

        def interrupt(*_: object) -> None:
            self._signalled = True  # In case it lands in a finalizer, which swallows exceptions.
            raise KeyboardInterrupt

        previous = {n: signal.signal(n, interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _drain(engine: Engine, listener: Listener) -> None:
    if not listener.stop(timeout=DRAIN_SECONDS) and engine.is_alive:
        engine.abort_request(abort_all=True)
        listener.stop(timeout=2)
