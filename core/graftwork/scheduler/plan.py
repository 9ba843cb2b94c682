"""What the scheduler and the runner tell each other. They share nothing else."""

from msgspec import Struct

from graftwork.transport.messages import (
    Ending,
    Frame,
    ImageSpec,
    LogprobSpec,
    PoolingSpec,
    ProcessorSpec,
    SamplingSpec,
    TokenLogprobs,
)


class Admission(Struct, array_like=True):
    """A request takes over a row of the runner's tables."""

    row: int
    pages: list[int]
    sampling: SamplingSpec
    logprobs: LogprobSpec | None
    output_ids: list[int]
    """What it generated before it was retracted."""
    return_hidden_states: bool = False
    processors: ProcessorSpec | None = None
    prompt_ids: bytes = b""
    """As native int32, and only for `processors`."""
    guided_id: str = ""
    """The request's id, if it has a `GuideSpec`."""
    pooling: PoolingSpec | None = None
    images: tuple[ImageSpec, ...] = ()
    adapter_slot: int = -1
    input_embeds: Frame | None = None


class Chunk(Struct, array_like=True):
    """Tokens that the host knows, to be computed from position `start`."""

    row: int
    start: int
    token_ids: bytes
    """As native int32."""
    samples: bool
    score_offset: int = 0
    score_ids: list[int] = []
    """Prompt tokens to score: the first follows this chunk's token at `score_offset`."""

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) // 4


class DraftGrant(Struct, array_like=True):
    """A request has pages for up to `limit` drafts after its token."""

    index: int
    """In the plan's `rows`."""
    limit: int
    start: int
    token_ids: bytes
    """As native int32: all that it knows from `start`. Earlier grants gave those before."""


class DraftRun(Struct, array_like=True):
    num_drafted: int
    token_ids: list[int]
    """The accepted drafts, which come before its token in the result. None is a stop token."""
    logprobs: list[TokenLogprobs]


class StepPlan(Struct):
    """The batch is one token for each of `rows`, then the chunks."""

    rows: list[int] = []
    """Requests that compute the token last sampled in their row, and sample the next."""
    positions: list[int] = []
    chunks: list[Chunk] = []
    admissions: list[Admission] = []
    new_pages: list[tuple[int, int, int]] = []
    """Row, index in that row, and page."""
    sliding_pages: list[tuple[int, int, int]] = []
    """The same for every change to the sliding group's table, admissions included."""
    drafts: list[DraftGrant] = []
    num_drafts: int = 0
    """Set by the runner, once it has added so many drafts to the end of `rows`."""
    common_size: int = 0
    """With DP attention: the tokens that each replica brings to the experts, padding included."""
    token_ids: list[int] = []
    """With speculation, for each of `rows`: its token, or -1 where only the device knows it."""

    @property
    def num_tokens(self) -> int:
        return len(self.rows) + sum(chunk.num_tokens for chunk in self.chunks)


class StepResult(Struct):
    token_ids: list[int] = []
    """One for each of the plan's `rows`, then one for each chunk that samples."""
    logprobs: dict[int, TokenLogprobs] = {}
    """By index in `token_ids`."""
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
    """By index in the plan's `chunks`."""
    hidden_states: dict[int, list[bytes]] = {}
    """By index in the plan's `rows` followed by its `chunks`: one for each token."""
    vectors: dict[int, bytes] = {}
    """By index in the plan's `chunks`: those that end a prompt which is pooled."""
    failures: dict[int, Ending] = {}
    """By index in `token_ids`: the requests whose token is void, and that must end."""
    runs: list[DraftRun] = []
    """One for each of the plan's `drafts`."""
