"""A request's sampling parameters: their ranges, and what the step loop is told of them."""

import difflib
import hashlib
import logging
import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from graftwork.api import ConfigurationError, RequestError
from graftwork.frontend.intake.checks import check_ids, convert, plain
from graftwork.registry.settings import FrontendOptions
from graftwork.transport.messages import SamplingSpec

logger = logging.getLogger("graftwork")

MAX_STOP_LENGTH = 1024

_FLOATS = (
    "temperature",
    "top_p",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
# Scales beyond these change no draw, but would overflow or vanish in float32.
_TINY, _HUGE = 1e-6, 1e9

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]


class SamplingParams(Struct, kw_only=True):
    max_new_tokens: _Count | None = 128
    min_new_tokens: _Count = 0
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_k: int = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    logit_bias: dict[Any, float] = {}
    stop: tuple[_Stop, ...] = ()
    stop_regex: tuple[_Stop, ...] = ()
    stop_token_ids: tuple[Any, ...] = ()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    n: Annotated[int, Meta(ge=1)] = 1
    stream_interval: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    sampling_seed: int | None = None
    custom_params: dict[str, Any] | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    thinking_budget: _Count | None = None


_NAMES = frozenset(SamplingParams.__struct_fields__)


def parse_params(given: Any, preferred: Mapping[str, Any]) -> SamplingParams:
    """Check all that doesn't depend on the model. `preferred` replaces the defaults."""
    if not isinstance(given, Mapping):
        raise RequestError("sampling_params must be a dict, or for a batch a list of dicts.")
    _refuse_unknown(given)
    chosen = {name: v for name, v in given.items() if v is not None or name == "max_new_tokens"}
    values = {**preferred, **chosen}
    for name in ("stop", "stop_regex"):
        if isinstance(values.get(name), str):
            values[name] = [values[name]]
    if isinstance(biases := values.get("logit_bias"), Mapping):
        values["logit_bias"] = {key: plain(bias) for key, bias in biases.items()}
    for name in _FLOATS:
        if isinstance(value := plain(values.get(name)), float) and not math.isfinite(value):
            raise RequestError(f"{name} must be a finite number.")
    params = convert(values, SamplingParams)
    if "max_new_tokens" in values and values["max_new_tokens"] is None:
        params.max_new_tokens = None
    if params.top_k < 1 and params.top_k != -1:
        raise RequestError("top_k must be at least 1, or -1 for no limit.")
    if not all(map(math.isfinite, params.logit_bias.values())):
        raise RequestError("logit_bias must hold finite numbers. Use -100 to ban a token.")
    if params.max_new_tokens is not None and params.min_new_tokens > params.max_new_tokens:
        raise RequestError(
            f"min_new_tokens ({params.min_new_tokens}) is above "
            f"max_new_tokens ({params.max_new_tokens})."
        )
    return params


def check_bounds(params: SamplingParams, options: FrontendOptions) -> None:
    if params.n > options.max_n:
        raise RequestError(f"n can be at most {options.max_n} (see max_n).")
    for name in ("stop", "stop_regex"):
        if len(getattr(params, name)) > options.max_stops:
            raise RequestError(f"{name} can hold at most {options.max_stops} (see max_stops).")


def parse_preferred(options: FrontendOptions) -> Mapping[str, Any]:
    option = options.preferred_sampling_params
    try:
        preferred = msgspec.json.decode(option) if isinstance(option, str) else option or {}
        check_bounds(parse_params(preferred, {}), options)
    except (RequestError, msgspec.DecodeError) as error:
        raise ConfigurationError(f"preferred_sampling_params can't be used: {error}") from None
    return dict(preferred)


def check_preferred_ids(preferred: Mapping[str, Any], vocab_size: int) -> None:
    try:
        sampling_spec(parse_params(preferred, {}), vocab_size, frozenset())
    except RequestError as error:
        raise ConfigurationError(f"preferred_sampling_params can't be used: {error}") from None


def usable_defaults(recommended: Mapping[str, float]) -> dict[str, float]:
    """A checkpoint's sampling defaults, less any for which every request would be refused."""
    usable = {}
    for name, value in recommended.items():
        try:
            parse_params({name: value}, {})
            usable[name] = value
        except RequestError as error:
            logger.warning("The checkpoint's default %s=%s is ignored: %s", name, value, error)
    return usable


def sampling_spec(params: SamplingParams, vocab_size: int, eos: frozenset[int]) -> SamplingSpec:
    """What the loop needs, but for the seed, which differs from sample to sample."""
    stop_ids = eos.union(check_ids("stop_token_ids", params.stop_token_ids, vocab_size))
    if params.ignore_eos:
        stop_ids = frozenset()
    if params.min_new_tokens and len(stop_ids) >= vocab_size:
        raise RequestError("min_new_tokens leaves no token to draw: all are in stop_token_ids.")
    biased = check_ids("logit_bias", [_as_id(key) for key in params.logit_bias], vocab_size)
    biases = (max(-_HUGE, min(bias, _HUGE)) for bias in params.logit_bias.values())
    return SamplingSpec(
        temperature=0.0 if params.temperature < _TINY else min(params.temperature, _HUGE),
        top_k=params.top_k if params.top_k < vocab_size else -1,
        top_p=max(params.top_p, 1 / _HUGE),
        min_p=params.min_p,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=max(params.repetition_penalty, _TINY),
        logit_bias=dict(zip(biased, biases, strict=True)),
        min_new_tokens=params.min_new_tokens,
        stop_token_ids=stop_ids,
    )


def sample_seed(seed: int, sample: int) -> int:
    """Hashed, not added: otherwise neighbouring seeds would share most of their samples."""
    seed %= 2**63
    if sample == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {sample}".encode()).digest()[:8]) >> 1


def _as_id(key: Any) -> Any:
    """JSON spells keys as text. What is no number is left for `check_ids` to refuse."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _refuse_unknown(given: Mapping[Any, Any]) -> None:
    for name in given:
        if name not in _NAMES:
            shown = str(name)[:40]
            nearest = difflib.get_close_matches(shown, _NAMES, n=1, cutoff=0.45)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise RequestError(f"There is no sampling parameter {shown!r}.{hint}")
