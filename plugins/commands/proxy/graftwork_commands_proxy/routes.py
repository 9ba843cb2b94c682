"""The proxy's routes. Keys are checked by the servers, which get the client's headers."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from graftwork_commands_proxy.servers import Refusal, Server, least_busy

_GENERATING = ("/generate", "/v1/completions", "/v1/chat/completions")
_DESCRIBING = ("/v1/models", "/model_info", "/get_model_info", "/server_info", "/get_server_info")
_FOR_ALL = ("/flush_cache", "/abort_request")
_OF_ONE_HOP = frozenset(
    ("connection", "content-encoding", "content-length", "expect", "host", "transfer-encoding")
)
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 30
"""Less than a server keeps a connection, so that none is closed under a request."""


def create_app(
    prefill: Sequence[str], decode: Sequence[str], max_body_bytes: int
) -> web.Application:
    routes = _Routes(prefill, decode)
    app = web.Application(client_max_size=max_body_bytes, middlewares=[_answer_refusals])
    app.cleanup_ctx.append(routes.connect)
    app.add_routes([web.get("/health", routes.health)])
    app.add_routes(web.post(path, routes.generate) for path in _GENERATING)
    app.add_routes(web.get(path, routes.describe) for path in _DESCRIBING)
    app.add_routes(web.post(path, routes.tell_all) for path in _FOR_ALL)
    app.add_routes([web.get("/flush_cache", routes.tell_all, allow_head=False)])
    return app


class _Routes:
    def __init__(self, prefill: Sequence[str], decode: Sequence[str]) -> None:
        self._urls = prefill, decode

    async def connect(self, _: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as session:
            self._prefill = [Server(url, "prefill", session) for url in self._urls[0]]
            self._decode = [Server(url, "decode", session) for url in self._urls[1]]
            yield

    async def generate(self, request: web.Request) -> web.StreamResponse:
        fields, headers = _fields(await request.read()), _headers(request)
        with least_busy(self._decode) as decode:
            with least_busy(self._prefill) as prefill:
                port = await prefill.bootstrap_port(headers)
                await decode.bootstrap_port(headers)
                # The servers tell apart the prompts and samples that share a room.
                meeting = {
                    "bootstrap_host": prefill.host,
                    "bootstrap_port": port,
                    "bootstrap_room": secrets.randbits(63),
                }
                body = msgspec.json.encode(fields | meeting)
                reply = web.StreamResponse()
                reading = asyncio.create_task(prefill.fetch("POST", request.path, headers, body))
                answering = asyncio.create_task(_relay(decode, request, headers, body, reply))
                try:
                    await asyncio.wait((reading, answering), return_when=asyncio.FIRST_COMPLETED)
                    # Once a stream has begun, the decode server reports what becomes of the rest.
                    if reading.done() and (refusal := reading.exception()) and not reply.prepared:
                        raise refusal
                except BaseException:
                    answering.cancel()
                    raise
                finally:
                    reading.cancel()
            await answering
        return reply

    async def describe(self, request: web.Request) -> web.Response:
        with least_busy(self._decode) as server:
            body = await server.fetch("GET", request.path, _headers(request))
        return web.Response(body=body, content_type="application/json")

    async def tell_all(self, request: web.Request) -> web.Response:
        body, headers = await request.read(), _headers(request)
        servers = (*self._prefill, *self._decode)
        calls = (server.fetch("POST", request.path_qs, headers, body) for server in servers)
        for answer in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
        return web.Response()

    async def health(self, _: web.Request) -> web.Response:
        """200 while a server of each role answers."""
        for servers in (self._prefill, self._decode):
            probes = (asyncio.wait_for(s.fetch("GET", "/health", {}), 2) for s in servers)
            answers = await asyncio.gather(*probes, return_exceptions=True)
            if not any(isinstance(answer, bytes) for answer in answers):
                raise Refusal.saying(503, f"No {servers[0].role} server is ready.")
        return web.Response()


async def _relay(
    server: Server,
    request: web.Request,
    headers: Mapping[str, str],
    body: bytes,
    reply: web.StreamResponse,
) -> None:
    try:
        async with server.request("POST", request.path, headers, body) as response:
            for name in ("content-type", "cache-control", "x-accel-buffering"):
                if name in response.headers:
                    reply.headers[name] = response.headers[name]
            async for chunk in response.content.iter_any():
                # Not before, so that a refusal by the prefill server can still set the status.
                try:
                    await reply.prepare(request)
                    await reply.write(chunk)
                except ConnectionError:
                    return  # The client has left, which is no fault of the server's.
    except Refusal as refusal:
        if not reply.prepared:
            raise
        with suppress(ConnectionError):
            await reply.write(b'\n\ndata: {"error":%b}\n\ndata: [DONE]\n\n' % refusal.body)


@web.middleware
async def _answer_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        message = f"The body is over the proxy's --max-body-bytes, {request.client_max_size}."
        refusal = Refusal.saying(413, message)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        message = (
            f"The proxy doesn't serve {request.method} {request.raw_path[:200]!r}. To generate, "
            f"POST to one of {', '.join(_GENERATING)}. Probe /health, and ask a server for more."
        )
        refusal = Refusal.saying(error.status, message)
    return web.Response(status=refusal.status, body=refusal.body, content_type="application/json")


def _fields(body: bytes) -> dict[str, object]:
    """The values stay as the client wrote them."""
    try:
        return {**msgspec.json.decode(body, type=dict[str, msgspec.Raw])}
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal.saying(400, f"The body must be a JSON object: {error}") from None


def _headers(request: web.Request) -> dict[str, str]:
    return {name: v for name, v in request.headers.items() if name.lower() not in _OF_ONE_HOP}
