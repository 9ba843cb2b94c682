"""Graftwork's HTTP server, with SGLang's and OpenAI's routes."""

from collections.abc import Iterator

from graftwork.api import CommandProvider, Provider, hookimpl
from graftwork_server.options import ServerOptions


@hookimpl
def graftwork_commands() -> Iterator[Provider]:
    yield CommandProvider(
        "serve",
        "graftwork_server.command:Serve",
        summary="Serve a model over HTTP, with SGLang's and OpenAI's routes.",
        options=ServerOptions,
        builds=("routes",),
    )


@hookimpl
def graftwork_routes() -> Iterator[Provider]:
    yield Provider(
        "sglang",
        "graftwork_server.routes.native:NativeRoutes",
        summary="/generate, /encode, probes, status and control.",
    )
    yield Provider(
        "openai",
        "graftwork_server.openai.routes:OpenAIRoutes",
        summary="Completions, chat, embeddings, models, scores and tokens.",
    )
