"""The request fields that completions and chat share."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from graftwork import Engine
from graftwork.api import RequestError, Tokenizer
from graftwork_server.bodies import Routed, unsupported
from graftwork_server.errors import FieldError
from graftwork_server.options import ServerOptions

_SAME_NAME = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "stop",
    "stop_regex",
    "stop_token_ids",
    "no_stop_trim",
    "ignore_eos",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "thinking_budget",
    "custom_params",
)
_ENGINE_KEYWORDS = (
    "rid",
    "priority",
    "cache_salt",
    "extra_key",
    "metadata",
    "lora_path",
    "custom_logit_processor",
    "logit_processors",
)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBody(Routed, kw_only=True):
    """Null selects a field's default. Ranges are the engine's to check."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = None
    n: int | None = None
    best_of: int | None = None
    seed: int | None = None
    min_tokens: int | None = None
    return_token_ids: bool | None = None

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_regex: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    regex: Any = None
    ebnf: Any = None
    json_schema: Any = None
    thinking_budget: int | None = None
    custom_params: Any = None

    rid: str | list[str] | None = None
    priority: int | None = None
    cache_salt: str | list[str] | None = None
    extra_key: str | list[str] | None = None
    metadata: dict[str, Any] | None = None
    lora_path: Any = None
    custom_logit_processor: Any = None
    logit_processors: list[str] | None = None
    return_hidden_states: bool | Literal["last"] | None = None

    @property
    def num_samples(self) -> int:
        return 1 if self.n is None else self.n

    def wants_token_ids(self, options: ServerOptions) -> bool:
        return options.return_token_ids if self.return_token_ids is None else self.return_token_ids

    def refuse_unsupported(self) -> None:
        """Refuse what would never reach the engine, which refuses the rest."""
        self.refuse_routing()
        if self.best_of not in (None, 1, self.num_samples):
            raise unsupported("best_of", "Use n with logprobs, and choose among the samples.")

    def take_adapter_from_model(self, served_model_name: str) -> None:
        """`base:adapter` beats `lora_path`. The served name may have colons of its own."""
        model = self.model or ""
        if model == served_model_name or model.startswith(f"{served_model_name}:"):
            model = model.removeprefix(served_model_name)
        self.lora_path = model.partition(":")[2].strip() or self.lora_path

    def constraint(self) -> Mapping[str, Any]:
        """The sampling parameter that holds the answer to a grammar, if one is asked for."""
        named = {"regex": self.regex, "ebnf": self.ebnf, "json_schema": self.json_schema}
        given = {name: value for name, value in named.items() if value not in (None, "")}
        formatted = _format_constraint(self.response_format or {"type": "text"})
        if given and formatted:
            raise FieldError("response_format", f"can't be combined with {', '.join(given)}.")
        return given or formatted

    def keywords(
        self, max_tokens: int | None, defaults: dict[str, Any], constraint: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The arguments for the engine, less the prompt and the logprobs."""
        sampling = {name: getattr(self, name) for name in _SAME_NAME}
        sampling |= {"sampling_seed": self.seed, "min_new_tokens": self.min_tokens}
        fixed = {"max_new_tokens": max_tokens, "n": self.num_samples, **constraint}
        return _given({name: getattr(self, name) for name in _ENGINE_KEYWORDS}) | {
            **self.placement(),
            "sampling_params": defaults | _given(sampling) | fixed,
            "return_hidden_states": bool(self.return_hidden_states),
            "stream": bool(self.stream),
            "incremental": True,
        }


def tokenizer_of(engine: Engine) -> Tokenizer:
    if engine.tokenizer is None:
        raise RequestError(
            "This request needs a tokenizer, and the server has --skip-tokenizer-init. "
            "Send ids to /generate, or to /v1/completions without echo and logprobs."
        )
    return engine.tokenizer


def _format_constraint(response_format: dict[str, Any]) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "structural_tag"}:
            return {"structural_tag": response_format}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"json_schema": schema}
        case {"type": "json_schema"}:
            raise FieldError("response_format", "needs an object in json_schema.schema.")
    reason = "must have the type text, json_object, json_schema or structural_tag."
    raise FieldError("response_format", reason)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
