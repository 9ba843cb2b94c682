"""`graftwork serve`. The main thread owns the engine and the signals; another serves HTTP."""

import gc
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from fastapi import FastAPI

from graftwork import Engine
from graftwork.api import Chat, Command, ConfigurationError, EngineError, RequestError
from graftwork_server.app import create_app
from graftwork_server.contract import RoutesContext
from graftwork_server.listener import Listener
from graftwork_server.options import ServerOptions
from graftwork_server.service import Service

logger = logging.getLogger("graftwork.server")

DEFAULT_ROUTES = ("openai", "sglang")


class Serve(Command):
    _signalled = False

    def run(self) -> int:
        with suppress(KeyboardInterrupt), self._interruptible():
            self._serve(self.context.options)
        return 0

    def check(self) -> Iterator[str]:
        options = self.context.options
        if not self.context.engine_options.get("model_path"):
            yield "Give --model-path: a checkpoint directory or a Hub id."
        try:
            with Listener(options.host, options.port):
                pass
        except ConfigurationError as error:
            yield str(error)
        self._create_app(Service(options))

    def _serve(self, options: ServerOptions) -> None:
        # Listening comes first, so that a busy port is found before the model has been loaded.
        with Listener(options.host, options.port) as listener:
            service = Service(replace(options, port=listener.port))
            listener.start(self._create_app(service), self.context.engine_options["log_level"])
            logger.info("Listening on %s while the model loads.", listener.url)
            with Engine(**self.context.engine_options) as engine:
                if not options.skip_server_warmup:
                    _warm_up(engine)
                # Otherwise each full collection stalls all streams to walk the imported libraries.
                gc.collect()
                gc.freeze()
                service.attach(engine)
                try:
                    logger.info("The server is fired up and ready to roll!")
                    self._watch(engine, listener)
                finally:
                    _drain(engine, listener, options.drain_timeout)

    def _create_app(self, service: Service) -> FastAPI:
        options = service.options
        if unknown := set(options.disable_routes) - set(DEFAULT_ROUTES):
            raise ConfigurationError(
                f"disable_routes names {', '.join(sorted(unknown))}. "
                f"The default sets are {', '.join(DEFAULT_ROUTES)}."
            )
        defaults = [name for name in DEFAULT_ROUTES if name not in options.disable_routes]
        context = RoutesContext(service=service)
        routes = self.context.build_enabled("routes", [*defaults, *options.routes], context)
        return create_app(service, routes)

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


def _warm_up(engine: Engine) -> None:
    """Pay for what is done on first use before a client has to. It leaves nothing in the cache."""
    params = {"max_new_tokens": 2, "min_new_tokens": 0, "n": 1, "sampling_seed": 0}
    with suppress(RequestError):  # The context may be tiny, or the model have no chat template.
        engine.generate(input_ids=[0], sampling_params=params)
        if engine.tokenizer:
            engine.tokenizer.encode_chat(Chat(messages=[{"role": "user", "content": "Hello"}]))
    engine.flush_cache()


def _drain(engine: Engine, listener: Listener, seconds: float) -> None:
    if not listener.stop(timeout=seconds if engine.is_alive else 2) and engine.is_alive:
        engine.abort_request(abort_all=True)
        listener.stop(timeout=2)
