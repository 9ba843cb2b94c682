"""The servers behind the proxy, and which of them gets the next request."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp
import msgspec

_REST_SECONDS = 5.0
"""For so long, a server that couldn't be reached is chosen only if all are like that."""


class Refusal(Exception):
    """An answer for the client, other than the one that it asked for."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status, self.body = status, body

    @classmethod
    def saying(cls, status: int, message: str) -> "Refusal":
        body = {"object": "error", "message": message, "type": "ProxyError", "code": status}
        return cls(status, msgspec.json.encode(body))


class _Info(msgspec.Struct):
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: int | None = None


@dataclass
class Server:
    url: str
    role: str
    session: aiohttp.ClientSession
    num_requests: int = 0
    last_chosen: float = 0.0
    resting_until: float = 0.0
    info: _Info | None = None

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @asynccontextmanager
    async def request(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Raises `Refusal` unless the status is 200."""
        try:
            async with self.session.request(
                method, self.url + path, headers=headers, data=body, allow_redirects=False
            ) as response:
                if response.status != 200:
                    if response.status >= 500:
                        self.info = None  # It may have been restarted with other options.
                    raise Refusal(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            self.info, self.resting_until = None, time.monotonic() + _REST_SECONDS
            message = f"The {self.role} server at {self.url} can't be reached: {error}"
            raise Refusal.saying(502, message) from None

    async def fetch(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> bytes:
        async with self.request(method, path, headers, body) as response:
            return await response.read()

    async def bootstrap_port(self, headers: Mapping[str, str]) -> int | None:
        """Also checks its role. It is asked with a client's key, as the proxy has none."""
        if not (info := self.info):
            try:
                answer = await self.fetch("GET", "/server_info", headers)
                info = msgspec.json.decode(answer, type=_Info)
            except msgspec.DecodeError:
                info = _Info()
            if info.disaggregation_mode != self.role:
                raise Refusal.saying(
                    502, f"Start the server at {self.url} with --disaggregation-mode {self.role}."
                )
            self.info = info
        return info.disaggregation_bootstrap_port


@contextmanager
def least_busy(servers: Sequence[Server]) -> Iterator[Server]:
    now = time.monotonic()
    server = min(servers, key=lambda s: (s.resting_until > now, s.num_requests, s.last_chosen))
    server.last_chosen = now
    server.num_requests += 1
    try:
        yield server
    finally:
        server.num_requests -= 1
