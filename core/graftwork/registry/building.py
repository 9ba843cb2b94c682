"""Constructs a provider, so that its failures bear its name, now and later."""

import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graftwork.api import ConfigurationError, Context, EngineError, RequestError, name_failure
from graftwork.api.failures import remember
from graftwork.registry.discovery import Entry

logger = logging.getLogger("graftwork")


def construct(entry: Entry, context: Context) -> Any:
    target = entry.provider.target
    try:
        factory = pkgutil.resolve_name(target) if isinstance(target, str) else target
    except Exception as error:
        raise ConfigurationError(f"The {entry} can't be imported: {error}") from error
    with naming_failures(f"Building the {entry}"):
        provider = factory(context)
        if provider is None:
            raise TypeError("its target returned None")
    remember(provider, str(entry))
    return provider


@contextmanager
def naming_failures(work: str) -> Iterator[None]:
    """Lets the errors that are raised on purpose pass, and turns any other into `EngineError`."""
    try:
        yield
    except (ConfigurationError, EngineError, RequestError):
        raise
    except Exception as error:
        logger.exception("%s has failed.", work)
        raise EngineError(f"{work} failed with {name_failure(error)}: {error}") from error
