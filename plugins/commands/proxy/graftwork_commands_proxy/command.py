"""Checks the options, and listens until a signal comes."""

import asyncio
import signal
import sys
from urllib.parse import urlsplit

from aiohttp import web

from graftwork.api import Command, ConfigurationError
from graftwork_commands_proxy import ProxyOptions
from graftwork_commands_proxy.routes import create_app
from graftwork_hardware_host.network import bracketed

_BACKLOG = 4096
_DRAIN_SECONDS = 20


class Proxy(Command):
    def run(self) -> int:
        options: ProxyOptions = self.context.options
        if not options.host:
            raise ConfigurationError("--host is empty. Give 127.0.0.1, or 0.0.0.0 for every one.")
        prefill, decode = _urls("--prefill", options.prefill), _urls("--decode", options.decode)
        asyncio.run(_serve(create_app(prefill, decode, options.max_body_bytes), options))
        return 0


def _urls(flag: str, urls: tuple[str, ...]) -> list[str]:
    if not urls or not all(map(_is_server, urls)):
        raise ConfigurationError(f"{flag} takes one or more URLs, such as http://10.0.0.1:30000.")
    return [url.rstrip("/") for url in urls]


def _is_server(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_place = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_place and parts.scheme in ("http", "https") and "@" not in parts.netloc


async def _serve(app: web.Application, options: ProxyOptions) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # Cancelling a handler closes its two requests, which the servers take for an abort.
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=_DRAIN_SECONDS
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, options.host, options.port, backlog=_BACKLOG).start()
        except OSError as error:
            raise ConfigurationError(
                f"Can't listen on {options.host} port {options.port}: {error.strerror}. "
                "Give another --host or --port."
            ) from None
        host = bracketed(options.host)
        print(f"Listening on http://{host}:{runner.addresses[0][1]}", file=sys.stderr, flush=True)
        await stop.wait()
    finally:
        await runner.cleanup()
