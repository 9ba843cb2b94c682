"""The messages between the front end and the step loop. Each direction is one ordered channel."""

from typing import Any, Literal

from msgspec import Struct

from graftwork.api.errors import ConfigurationError, EngineError
from graftwork.api.failures import name_failure
from graftwork.api.grammar import Grammar
from graftwork.api.observers import LoopFigures
from graftwork.api.pooling import PoolingConfig
from graftwork.transport.commands import Command

LOGPROB_FLOOR = -9999.0
"""Stands for anything lower, so that results are always valid JSON."""


class SamplingSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Checked sampling parameters."""

    seed: int = 0
    """From 0 to 2**63 - 1. The front end draws one for a request that gives none."""
    temperature: float = 0.0
    """Zero is greedy; any other value is at least 1e-6."""
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_new_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    """Every id that ends the request, EOS included. Empty under `ignore_eos`."""


class LogprobSpec(Struct, frozen=True, kw_only=True):
    prompt_start: int | None = None
    """Score the prompt tokens after this position. None scores only the output."""
    num_top: int = 0
    token_ids: tuple[int, ...] = ()


class ProcessorSpec(Struct, frozen=True, kw_only=True):
    names: tuple[str, ...] = ()
    """Providers, in the order in which they run."""
    custom: str = ""
    """A `CustomLogitProcessor` to run after them. Set only if the operator allows it."""
    params: bytes
    """`custom_params` as MessagePack, from which each processor gets a copy of its own."""


class ThinkingSpec(Struct, frozen=True, kw_only=True):
    start_ids: tuple[int, ...]
    """With which the model may start to think. Empty if the prompt has it thinking already."""
    end_marker: bytes
    end_ids: tuple[int, ...]
    """The spelling of `end_marker` that is forced when `budget` runs out."""
    answer_ids: tuple[int, ...] = ()
    """Forced ahead of the grammar."""
    budget: int | None = None


class GuideSpec(Struct, frozen=True, kw_only=True):
    grammars: tuple[Grammar, ...] = ()
    """The answer follows one of these, which its first tokens decide."""
    thinking: ThinkingSpec | None = None
    min_new_tokens: int = 0
    """Until then, stop tokens are allowed only where the grammar leaves nothing else."""


class PoolingSpec(Struct, frozen=True, kw_only=True):
    length: int
    """That of the prompt."""
    token_types: bytes = b""
    """One byte for each token. Empty means zeros."""
    uses_cache: bool = False
    """Whether the vector can be had without computing a prefix again."""


class Frame:
    """Many bytes, which a link carries beside its message: once, and without copying them."""

    def __init__(self, data: memoryview) -> None:
        self.data = data


class ImageSpec(Struct, frozen=True, kw_only=True):
    start: int
    """The position of its first token."""
    positions: bytes
    """As native int32: those of the tokens that take its embeddings."""
    digest: bytes
    """The SHA-256 of its tokens, its shape and its pixels."""
    shape: tuple[int, ...]
    pixels: Frame
    is_input_embeds: bool = False
    """Then it is no image but the whole prompt, and `pixels` has its vectors as float32."""


class Ending(Struct, array_like=True):
    reason: Literal["stop", "length", "abort", "error", "invalid", "overloaded"]
    """With `stop`, the last token is the one that matched. The last three are raised."""
    message: str = ""


class Bootstrap(Struct, frozen=True, kw_only=True):
    """With `bootstrap_room`, how a request's halves on two servers find each other."""

    host: str
    port: int
    sample: int
    """Tells apart the requests of a call that share a room."""
    refusal: Ending | None = None
    """The front end has refused the call, and this request only carries that to the other half."""


class RequestSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A checked request: its ids are in range and it fits `Limits.max_request_tokens`."""

    id: str
    """Never used twice in an engine's life."""
    token_ids: bytes
    """The prompt as native int32."""
    max_new_tokens: int
    sampling: SamplingSpec = SamplingSpec()
    logprobs: LogprobSpec | None = None
    processors: ProcessorSpec | None = None
    guide: GuideSpec | None = None
    pooling: PoolingSpec | None = None
    images: tuple[ImageSpec, ...] = ()
    adapter: str = ""
    """A name, which only the loop can check. Set only if the engine takes adapters."""
    return_hidden_states: bool = False
    report_interval: int = 1
    """Tokens between two `Progress` reports. Zero reports only at the end."""
    priority: int | None = None
    cache_namespace: str = ""
    metadata: dict[str, Any] = {}
    dp_rank: int | None = None
    """The replica that the caller named."""
    bootstrap_room: int | None = None
    bootstrap: Bootstrap | None = None
    family: str = ""
    """Equal for the samples of one prompt, if there are several of them and of replicas."""


class Submit(Struct, tag=True):
    requests: list[RequestSpec]
    names: list[tuple[str, str]] = []
    """Only to a shared loop: each one's rid, and the one that its caller gave."""


class Abort(Struct, tag=True):
    """End these requests. Each that is still live gets a last `Progress`; others are ignored."""

    ids: list[str]


class AbortNamed(Struct, tag=True):
    """Only to a shared loop: end the requests of this rid, or all, whoever submitted them."""

    rid: str | None


class Call(Struct, tag=True):
    """Answered by a `Reply` with the same id, though not always in order."""

    id: int
    command: Command


class Stop(Struct, tag=True):
    """Leave the loop at once."""


class TokenLogprobs(Struct, array_like=True):
    """The scores at one position."""

    logprob: float
    top: list[tuple[float, int]]
    """Logprob and id, best first."""
    chosen: list[float]
    """One for each of `LogprobSpec.token_ids`."""


def queue_is_full(limit: int) -> str:
    return f"The request queue is full (max_queued_requests={limit}). Try again later."


def sendable(text: str) -> str:
    """Another's message, cut short and without the lone surrogates that no link can carry."""
    return text[:2000].encode(errors="replace").decode()


class DraftTally(Struct, frozen=True, array_like=True):
    """Counts only the steps that had drafts."""

    num_steps: int = 0
    num_drafted: int = 0
    num_accepted: int = 0

    def __add__(self, other: "DraftTally") -> "DraftTally":
        return DraftTally(
            self.num_steps + other.num_steps,
            self.num_drafted + other.num_drafted,
            self.num_accepted + other.num_accepted,
        )

    @property
    def accept_length(self) -> float:
        return 1 + self.num_accepted / self.num_steps if self.num_steps else 0.0


class Progress(Struct, array_like=True):
    """What a request has gained since its last report. Its last report has an `ending`."""

    id: str
    token_ids: list[int]
    cached_tokens: int = 0
    num_retractions: int = 0
    ending: Ending | None = None
    logprobs: list[TokenLogprobs] = []
    """One for each of `token_ids`, if they were asked for."""
    prompt_logprobs: list[TokenLogprobs] = []
    """In the first report: one for each prompt position after `LogprobSpec.prompt_start`."""
    hidden_states: list[bytes] = []
    """As float32, one for each position computed since the last report, if they were asked for."""
    vector: bytes = b""
    """As float32, in the last report of a request with a `PoolingSpec`."""
    draft_tally: DraftTally | None = None
    """Since its start."""
    cached_details: dict[str, int] | None = None
    """`cached_tokens` by where they were found, if the engine has a cache tier."""


class Outputs(Struct, tag=True):
    progress: list[Progress]


class Timing(Struct, array_like=True):
    """When, by `time.monotonic`, a request was taken in or a step read some of its prompt."""

    id: str
    stage: Literal["enqueue", "prefill", "first_token"]
    """The last is the prefill that samples."""
    start: float
    end: float


class Timings(Struct, tag=True):
    """Sent only after `Observe`, as are `Figures`. They precede the `Progress` of their step."""

    timings: list[Timing]


class Figures(Struct, tag=True):
    figures: LoopFigures


class WeightsChanged(Struct, tag=True):
    """From a shared loop, after another front end's update. None means as before."""

    weight_version: str | None = None
    model_path: str | None = None


class Place(Struct, array_like=True):
    id: str
    dp_rank: int


class Placed(Struct, tag=True):
    """Sent only if there are several replicas. It precedes all other news of these requests."""

    places: list[Place]


class ReplicaChanged(Struct, tag=True):
    """One of several replicas has taken an update, or has stopped for the reason in `loss`."""

    dp_rank: int
    weight_version: str | None = None
    loss: str | None = None


class Reply(Struct, tag=True):
    id: int
    value: Any = None
    refusal: str | None = None


class PoolingInfo(Struct, frozen=True, kw_only=True):
    config: PoolingConfig
    size: int
    bidirectional: bool
    uses_cache: bool
    normalizes: bool


class Limits(Struct, frozen=True, kw_only=True):
    vocab_size: int
    context_length: int
    pool_tokens: int
    embedding_width: int = 0
    """That of `input_embeds`, if the model can take them."""
    pooling: PoolingInfo | None = None
    """Set if the engine encodes, and so doesn't generate."""

    @property
    def max_request_tokens(self) -> int:
        """The most that a prompt and its output may come to."""
        return min(self.context_length - (0 if self.pooling else 1), self.pool_tokens)


class Ready(Struct, tag=True, kw_only=True):
    """The loop's first message, unless it is `Failed`."""

    limits: Limits
    architecture: str
    model_type: str | None = None
    takes_images: bool = False
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, int | float]  # With `float` alone, top_k would arrive as one.
    resolved: dict[str, Any]
    """The values chosen for options that were left automatic, provider names included."""
    providers: list[tuple[str, str]]
    """The kind and name of every provider that the loop has built."""


class Failed(Struct, tag=True):
    """The loop's last message when it can't start or go on."""

    message: str
    misconfigured: bool

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        """An error that wasn't raised on purpose is named along with its provider."""
        is_meant = isinstance(error, ConfigurationError | EngineError)
        text = str(error) if is_meant else f"{name_failure(error)}: {error}"
        return cls(sendable(text), isinstance(error, ConfigurationError))

    def as_error(self, prefix: str = "") -> Exception:
        return (ConfigurationError if self.misconfigured else EngineError)(prefix + self.message)


ToLoop = Submit | Abort | AbortNamed | Call | Stop
FromLoop = (
    Ready | Outputs | Timings | Figures | WeightsChanged | Placed | ReplicaChanged | Reply | Failed
)
