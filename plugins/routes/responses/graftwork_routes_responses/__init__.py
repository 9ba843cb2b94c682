"""OpenAI's Responses API, without stored state."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_routes() -> Iterator[Provider]:
    yield Provider(
        "responses",
        f"{__name__}.routes:ResponsesRoutes",
        summary="/v1/responses, without stored state.",
    )
