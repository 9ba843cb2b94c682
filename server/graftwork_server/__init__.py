"""Graftwork's HTTP server, with SGLang's and OpenAI's routes."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl

from graftwork_server.options import ServerOptions


@hookimpl
def graftwork_commands() -> Iterator[Provider]:
    yield Provider(
        "serve",
        "graftwork_server.command:Serve",
        summary="Serve a model over HTTP, with SGLang's and OpenAI's routes.",
        options=ServerOptions,
    )
