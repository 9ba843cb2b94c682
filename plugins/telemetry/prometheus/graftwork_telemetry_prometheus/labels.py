"""Custom labels: read from a header, and kept from multiplying the series without bound."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from graftwork.api import IncomingRequest, Middleware, MiddlewareContext, RequestError
from graftwork_telemetry_prometheus.options import MetricsOptions

logger = logging.getLogger("graftwork")

METADATA_KEY = "custom_labels"
MAX_VALUE_LENGTH = 128
OVERFLOW = "__other__"


class CustomLabels(Middleware):
    """Overwrites what the body has under its key, so that a gateway's header has the last word."""

    def __init__(self, context: MiddlewareContext) -> None:
        super().__init__(context)
        self._header = context.options.tokenizer_metrics_custom_labels_header.lower()
        self._allowed = context.options.tokenizer_metrics_allowed_custom_labels
        if not context.options.enable_metrics:
            logger.warning("Custom labels show in no metric without enable_metrics.")

    def process(self, request: IncomingRequest) -> IncomingRequest:
        labels = self._read(request.headers.get(self._header) or "{}")
        return replace(request, metadata={**request.metadata, METADATA_KEY: labels})

    def _read(self, header: str) -> dict[str, str]:
        with suppress(UnicodeError):  # Servers read a header as Latin-1, and clients send UTF-8.
            header = header.encode("latin-1").decode()
        try:
            given = json.loads(header)
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise RequestError(f"The header {self._header} must hold a JSON object.")
        labels = {}
        for name in self._allowed:
            if (value := given.get(name)) is not None:
                labels[name] = text = value if isinstance(value, str) else json.dumps(value)
                if len(text) > MAX_VALUE_LENGTH or not text.isprintable():
                    raise RequestError(
                        f"The label {name} in the header {self._header} must be printable text "
                        f"of at most {MAX_VALUE_LENGTH} characters."
                    )
        return labels


class LabelSets:
    """The first combinations of values keep their own series, and all later ones share one."""

    def __init__(self, options: MetricsOptions) -> None:
        self.names = options.tokenizer_metrics_allowed_custom_labels
        self._limit = options.max_custom_label_sets
        self._seen: set[tuple[str, ...]] = set()

    def values(self, metadata: Mapping[str, Any]) -> tuple[str, ...]:
        values = tuple(metadata.get(METADATA_KEY, {}).get(name, "") for name in self.names)
        if any(values) and values not in self._seen:
            if len(self._seen) >= self._limit:
                return (OVERFLOW,) * len(values)
            self._seen.add(values)
        return values
