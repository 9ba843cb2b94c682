"""An incremental detokenizer with stop strings and patterns."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_detokenizers() -> Iterator[Provider]:
    yield Provider(
        "incremental",
        f"{__name__}.stream:IncrementalDetokenizer",
        summary="Streams whole characters, and holds back what may become a stop",
    )
