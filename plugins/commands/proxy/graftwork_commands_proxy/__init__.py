"""`graftwork proxy`: sends each request to a prefill server and to a decode server."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import CommandProvider, Provider, hookimpl, option


@dataclass(frozen=True)
class ProxyOptions:
    """The proxy."""

    prefill: tuple[str, ...] = option((), "The prefill servers' URLs, as decode servers see them.")
    decode: tuple[str, ...] = option((), "The decode servers' URLs.")
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 is every interface.")
    port: int = option(30000, "The port; 0 takes a free one.", minimum=0, maximum=65535)
    max_body_bytes: int = option(16 * 2**20, "The largest request body to accept.", minimum=1)


@hookimpl
def graftwork_commands() -> Iterator[Provider]:
    yield CommandProvider(
        "proxy",
        "graftwork_commands_proxy.command:Proxy",
        summary="Serve prefill and decode servers at one address.",
        options=ProxyOptions,
        engine_flags=False,
    )
