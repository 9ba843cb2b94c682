"""Runs other decoder models on transformers' own modules."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_models() -> Iterator[Provider]:
    # Without `handles`, it is chosen when named or when no provider is made for the architecture.
    yield Provider(
        "transformers",
        "graftwork_models_transformers.model:Fallback",
        summary="Other decoder models, on transformers' own modules",
    )
