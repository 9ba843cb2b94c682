"""Anthropic's Messages API."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_routes() -> Iterator[Provider]:
    yield Provider(
        "anthropic",
        f"{__name__}.routes:AnthropicRoutes",
        summary="/v1/messages and its count of tokens.",
    )
