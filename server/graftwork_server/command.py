"""`graftwork serve`. The main thread owns the engine and the signals; another serves HTTP."""

import gc
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import FastAPI

from graftwork import Engine
from graftwork.api import (
    Caller,
    Chat,
    Command,
    ConfigurationError,
    EngineError,
    Follower,
    Node,
    RequestError,
)
from graftwork_server.app import create_app
from graftwork_server.contract import DEFAULT_ROUTES, RoutesContext, default_routes
from graftwork_server.following import follow
from graftwork_server.listener import Listener, leave_out_of_access_log
from graftwork_server.options import ServerOptions
from graftwork_server.service import Service
from graftwork_server.workers import Orders, Workers

logger = logging.getLogger("graftwork.server")


class Serve(Command):
    _signalled = False

    def run(self) -> int:
        with suppress(KeyboardInterrupt), self._interruptible():
            self._serve(self.context.options)
        return 0

    def follow(self, node: Node, start: Callable[[], Follower]) -> int:
        with suppress(KeyboardInterrupt), self._interruptible():
            follow(node, start, self.context.options, self._log_level, lambda: self._signalled)
        return 0

    def check(self) -> Iterator[str]:
        options = self.context.options
        if not self.context.engine_options.get("model_path"):
            yield "Give --model-path: a checkpoint directory or a Hub id."
        if problem := self._problem_with_workers():
            yield problem
        try:
            with Listener(options.host, options.port):
                pass
        except ConfigurationError as error:
            yield str(error)
        self._create_app(Service(options))

    def _serve(self, options: ServerOptions) -> None:
        if problem := self._problem_with_workers():
            raise ConfigurationError(problem)
        # Listening comes first, so that a busy port is found before the model has been loaded.
        with Listener(options.host, options.port) as listener:
            service = Service(replace(options, port=listener.port))
            work = partial(self._work, listener, service)
            with Workers(options.tokenizer_worker_num - 1, work) as workers:
                self._lead(listener, service, workers)

    def _lead(self, listener: Listener, service: Service, workers: Workers) -> None:
        self._listen(listener, service)
        logger.info("Listening on %s while the model loads.", listener.url)
        with Engine(**self._engine_options(service.options)) as engine:
            if not service.options.skip_server_warmup:
                _warm_up_model(engine)
            workers.invite(engine)
            try:
                _attach(service, engine)
                self._watch(engine, listener, workers, until=lambda: workers.are_ready)
                logger.info("The server is fired up and ready to roll!")
                self._watch(engine, listener, workers, until=lambda: engine.is_asked_to_stop)
                self._signalled = True  # This node's own SIGTERM may still be on its way.
            finally:
                _drain(engine, listener, workers, service.options.drain_timeout)

    def _engine_options(self, options: ServerOptions) -> dict[str, Any]:
        """Routers look for a bootstrap port at the address of its server."""
        given = dict(self.context.engine_options)
        if given.get("disaggregation_mode") in ("prefill", "decode"):
            given["disaggregation_host"] = given.get("disaggregation_host") or options.host
        return given

    def _work(self, listener: Listener, service: Service, orders: Orders) -> None:
        """The life of each further process. It takes no connection until it can answer."""
        if not (ticket := orders.wait_for_ticket()):
            return
        with Engine.join(ticket) as engine:
            _attach(service, engine)
            self._listen(listener, service)
            orders.report_ready()
            while engine.is_alive and listener.is_serving and not orders.say_stop(0.1):
                pass
            # The first process aborts what is left by then, unless it has been killed.
            deadline = time.monotonic() + service.options.drain_timeout
            while not listener.stop(0.1) and engine.is_alive and time.monotonic() < deadline:
                pass
            listener.stop(timeout=2)

    def _listen(self, listener: Listener, service: Service) -> None:
        if prefixes := service.options.uvicorn_access_log_exclude_prefixes:
            leave_out_of_access_log(prefixes)
        listener.start(self._create_app(service), self._log_level)

    @property
    def _log_level(self) -> str:
        return str(self.context.options.log_level_http or self.context.engine_options["log_level"])

    def _problem_with_workers(self) -> str | None:
        in_process = self.context.engine_options.get("in_process")
        if in_process and self.context.options.tokenizer_worker_num > 1:
            return "--tokenizer-worker-num above 1 can't be used with --in-process. Leave one out."
        return None

    def _create_app(self, service: Service) -> FastAPI:
        options = service.options
        if unknown := set(options.disable_routes) - set(DEFAULT_ROUTES):
            raise ConfigurationError(
                f"disable_routes names {', '.join(sorted(unknown))}. "
                f"The default sets are {', '.join(DEFAULT_ROUTES)}."
            )
        defaults = [
            name for name in default_routes(self.context) if name not in options.disable_routes
        ]
        context = RoutesContext(service=service)
        routes = self.context.build_enabled("routes", [*defaults, *options.routes], context)
        return create_app(service, routes)

    def _watch(
        self, engine: Engine, listener: Listener, workers: Workers, until: Callable[[], bool]
    ) -> None:
        while not until():
            if self._signalled:
                raise KeyboardInterrupt
            if not engine.is_alive:
                raise EngineError("The engine has stopped, so the server does too.")
            if not listener.is_serving:
                raise EngineError("The HTTP server has stopped. The log above says why.")
            workers.check()
            time.sleep(0.1)

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Treat SIGTERM as Ctrl-C."""

        def interrupt(number: int, _: object) -> None:
            if self._signalled and number == signal.SIGTERM:
                return  # Under torchrun it comes twice: from the supervisor, and passed on.
            self._signalled = True  # In case it lands in a finalizer, which swallows exceptions.
            raise KeyboardInterrupt

        previous = {n: signal.signal(n, interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _warm_up_model(engine: Engine) -> None:
    """Pay for what is done on first use before a client has to. It leaves nothing in the cache."""
    params = {"max_new_tokens": 2, "min_new_tokens": 0, "n": 1, "sampling_seed": 0}
    with suppress(RequestError), Caller(is_probe=True).calling():  # The context may be tiny.
        if engine.model_info.is_embedding:
            engine.encode(input_ids=[0])
        else:
            engine.generate(input_ids=[0], sampling_params=params)
    engine.flush_cache()


def _attach(service: Service, engine: Engine) -> None:
    if engine.tokenizer and not service.options.skip_server_warmup:
        with suppress(RequestError):  # The model may have no chat template.
            engine.tokenizer.encode_chat(Chat(messages=[{"role": "user", "content": "Hello"}]))
    # Otherwise each full collection stalls all streams to walk the imported libraries.
    gc.collect()
    gc.freeze()
    service.attach(engine)


def _drain(engine: Engine, listener: Listener, workers: Workers, seconds: float) -> None:
    def stop(timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        workers.stop(timeout=0)
        return listener.stop(timeout) and workers.stop(deadline - time.monotonic())

    if not stop(seconds if engine.is_alive else 2) and engine.is_alive:
        engine.abort_request(abort_all=True)
        stop(2)
