"""The options that the observer, the middleware and the route share."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise

from graftwork.api import ConfigurationError, option

_OWN_LABELS = ("model_name", "engine_type", "is_streaming", "cache_source", "le")


@dataclass(frozen=True)
class MetricsOptions:
    """Prometheus metrics."""

    enable_metrics: bool = option(False, "Keep metrics, which a server shows at /metrics.")
    bucket_time_to_first_token: tuple[float, ...] = option(
        (), "That histogram's edges, in seconds. Default: from 0.01 to 400."
    )
    bucket_inter_token_latency: tuple[float, ...] = option((), "The same. Default: 0.001 to 8.")
    bucket_e2e_request_latency: tuple[float, ...] = option((), "The same. Default: 0.1 to 4,000.")
    tokenizer_metrics_allowed_custom_labels: tuple[str, ...] = option(
        (), "Labels whose values a request may give in a header."
    )
    tokenizer_metrics_custom_labels_header: str = option(
        "x-custom-labels", "That header, which holds a JSON object."
    )
    max_custom_label_sets: int = option(
        256, "How many combinations of values each worker keeps apart.", minimum=1
    )

    def __post_init__(self) -> None:
        for name in (name for name in vars(self) if name.startswith("bucket_")):
            edges = getattr(self, name)
            if not all(map(math.isfinite, edges)) or any(a >= b for a, b in pairwise(edges)):
                raise ConfigurationError(f"{name} must be finite numbers in rising order.")
        labels = self.tokenizer_metrics_allowed_custom_labels
        for label in labels:
            is_taken = label in _OWN_LABELS or labels.count(label) > 1
            if is_taken or not re.fullmatch(r"(?!__)[A-Za-z_][A-Za-z0-9_]*", label):
                raise ConfigurationError(
                    f"tokenizer_metrics_allowed_custom_labels can't hold {label!r}. Give distinct "
                    f"names of letters, digits and underscores, but not {', '.join(_OWN_LABELS)}."
                )
