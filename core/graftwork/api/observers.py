"""The contract for an observer, which is told of requests and of the step loop's state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from graftwork.api.providers import Context
from graftwork.api.text import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ObserverContext(Context):
    served_model_name: str
    tokenizer: Tokenizer | None = None
    """None under `skip_tokenizer_init`."""
    role: Literal["prefill", "decode"] | None = None
    """The half of each request that this engine does, under `disaggregation_mode`."""
    worker: int = 0
    """Each process that shares a step loop has a number, its own requests and its own observers."""
    directory: Path | None = None
    """A private one that those processes share, and in which a socket's name may have 7 bytes."""


@dataclass(kw_only=True, eq=False)
class RequestRecord:
    """One sample of one prompt. Core updates it, and observers only read it.

    Times are those of `time.monotonic`. A pair is a start and an end.
    """

    rid: str
    """As in `meta_info["id"]`."""
    prompt_ids: Sequence[int]
    received_at: float
    """When `generate` was called, or any middleware had let it through."""
    submitted_at: float
    """When it had been checked and tokenized."""
    sampling_params: Mapping[str, Any] = field(default_factory=dict)
    """Its seed and limit as resolved, and the others that differ from their defaults."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    """Those of the `Caller`."""
    is_streamed: bool = False

    dp_rank: int | None = None
    """The replica that it was sent to, if there are several."""
    enqueued: tuple[float, float] | None = None
    """When the step loop took it in."""
    prefills: list[tuple[float, float]] = field(default_factory=list)
    """The steps that read its prompt. With overlap, one starts before the last has ended."""
    first_token_at: float | None = None
    ended_at: float | None = None
    output_ids: list[int] = field(default_factory=list)
    """Unless it is streamed, they may all arrive at the end."""
    cached_tokens: int = 0
    cached_details: Mapping[str, int] | None = None
    """Those by where they were found, if the engine has a cache tier."""
    num_retractions: int = 0
    finish_reason: Mapping[str, Any] | None = None
    """As in `meta_info`. A caller that leaves gives the type `abort`, and a failure `error`."""


@dataclass(frozen=True, kw_only=True)
class LoopFigures:
    """One step loop's state, whichever process submitted the requests."""

    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    num_used_tokens: int = 0
    token_usage: float = 0.0
    """The share of the KV pool that running requests hold."""
    gen_throughput: float = 0.0
    """Tokens a second of late, or zero at rest."""
    cache_hit_rate: float = 0.0
    """The share of prompt tokens found in the cache, in the last step that started requests."""
    spec_accept_length: float = 0.0
    """The mean tokens that a request gained from a step with drafts. Zero before the first."""
    num_steps: int = 0
    num_retractions: int = 0
    """This and `num_steps` are totals since the start."""
    dp_rank: int | None = None
    """Set if there are several replicas, each of which reports on its own."""
    is_lost: bool = False
    """The replica has stopped, and others go on."""


class Observer:
    """Override what you need. Calls come from any thread, but one at a time.

    All output waits while a call runs, so hand slow work to a thread, and never call the engine.
    An exception is logged and fails no request.
    """

    def __init__(self, context: ObserverContext) -> None:
        self.context = context

    def request_started(self, request: RequestRecord) -> None:
        """It is valid and about to be submitted. Exactly one `request_ended` will follow."""

    def first_token(self, request: RequestRecord) -> None:
        """Its first token has been sampled, though `output_ids` may not have it yet."""

    def later_tokens(self, request: RequestRecord, count: int, seconds: float) -> None:
        """It has gained `count` more tokens in the `seconds` since this or `first_token`."""

    def request_ended(self, request: RequestRecord) -> None:
        """Comes before its caller hears of the end. The record changes no more."""

    def loop_reported(self, figures: LoopFigures) -> None:
        """Comes a few times a second while steps run, and whenever the loop comes to rest."""

    def close(self) -> None:
        """The last call. Flush what is pending, in a few seconds at most."""
