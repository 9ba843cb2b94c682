"""What an engine tells its callers about its model and its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

import graftwork
from graftwork.api.urls import without_credentials
from graftwork.frontend.intake.sampling import usable_defaults
from graftwork.frontend.parsers import Parsers
from graftwork.registry import Entry, Setup
from graftwork.registry.options import names_a_secret
from graftwork.registry.settings import ModelOptions
from graftwork.transport.messages import Ready


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    model_path: str
    served_model_name: str
    architecture: str
    model_type: str | None
    vocab_size: int
    context_length: int
    max_request_tokens: int
    """The most that a prompt and its output may come to, in the context and in the KV pool."""
    sampling_defaults: Mapping[str, float]
    """What the checkpoint recommends for chat. `generate` does not apply it."""
    is_embedding: bool = False
    """Whether it encodes, and so doesn't generate."""
    takes_images: bool = False
    labels: tuple[str, ...] = ()
    """A classifier's, in the order of its logits."""


def describe_model(model: ModelOptions, ready: Ready) -> ModelInfo:
    path = model.source().path
    return ModelInfo(
        model_path=path,
        served_model_name=model.served_model_name or path,
        architecture=ready.architecture,
        model_type=ready.model_type,
        vocab_size=ready.limits.vocab_size,
        context_length=ready.limits.context_length,
        max_request_tokens=ready.limits.max_request_tokens,
        sampling_defaults=usable_defaults(ready.sampling_defaults),
        is_embedding=ready.limits.pooling is not None,
        takes_images=ready.takes_images,
        labels=ready.limits.pooling.config.labels if ready.limits.pooling else (),
    )


def describe_server(
    setup: Setup, ready: Ready, model: ModelInfo, parsers: Parsers, profiler: Entry | None
) -> bytes:
    """As JSON, so that each caller gets a copy of its own."""
    values: dict[str, Any] = setup.values() | ready.resolved | parsers.names
    info = values | {f"{kind}_backend": name for kind, name in setup.built if "tokenizer" in kind}
    info |= {
        "plugins": [_plugin_name(plugin) for plugin in values["plugins"]],
        "tokenizer_path": without_credentials(values["tokenizer_path"] or model.model_path),
        "model_path": model.model_path,
        "served_model_name": model.served_model_name,
        "context_length": model.context_length,
        "max_total_num_tokens": ready.limits.pool_tokens,
        "max_req_input_len": ready.limits.max_request_tokens,
        "status": "ready",
        "version": graftwork.__version__,
    }
    if profiler:
        info["profiler_backend"] = profiler.name
    secrets = [name for name, value in info.items() if _is_secret(name, value)]
    return msgspec.json.encode(info | dict.fromkeys(secrets, "<hidden>"), enc_hook=_as_text)


def _is_secret(name: str, value: object) -> bool:
    """Numbers are not, as in `bucket_time_to_first_token`."""
    items = value if isinstance(value, list | tuple) else [value]
    return names_a_secret(name) and not all(isinstance(one, int | float | None) for one in items)


def _as_text(value: object) -> str:
    return str(value) if isinstance(value, Path) else repr(value)


def _plugin_name(plugin: object) -> str:
    return plugin if isinstance(plugin, str) else getattr(plugin, "__name__", type(plugin).__name__)
