"""A request's state in the scheduler."""

import math
from array import array
from typing import Any

from graftwork.transport.messages import DraftTally, Ending, Progress, RequestSpec, TokenLogprobs


class Request:
    """There is no prefill state and no decode state, only `num_owed`."""

    def __init__(self, spec: RequestSpec, arrival: int, priority_sign: int) -> None:
        self.spec = spec
        self.id = spec.id
        self.arrival = arrival
        self.urgency = _urgency(spec.priority, priority_sign)
        self.token_ids = array("i", spec.token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.max_new_tokens = spec.max_new_tokens
        self.max_length = self.num_prompt_tokens + spec.max_new_tokens
        # The last token of the output is never fed back.
        self.max_computed = max(self.max_length - 1, self.num_prompt_tokens)

        self.num_computed = 0
        """Tokens whose KV is cached or planned."""
        self.row = -1
        self.pages: list[int] = []
        self.sliding_pages: list[int] = []
        """Its row in the sliding pool's table. It no longer holds the first `num_slid`."""
        self.num_slid = 0
        self.fed_by_device = False
        """Its next token is the one last sampled in its row, which the host may not know yet."""
        self._shuns_cache = spec.pooling is not None and not spec.pooling.uses_cache
        self.stale = self._shuns_cache
        """Its KV may not enter the cache: some is from earlier weights, or none could be used."""
        self.image_ids: dict[int, int] = {}
        """What its cache key holds in the place of each image's first token, by position."""
        self.num_told = 0
        """Of its tokens, how many the proposer has been sent since it got its row."""
        self.namespace = spec.cache_namespace
        """That of its cache key. An adapter's hash is put before it."""
        self.adapter_slot = -1
        self.last_step = -1
        self.ended = False

        self.cached_tokens = 0
        self.cached_details: dict[str, int] | None = None
        self.num_retractions = 0
        self.draft_tally: DraftTally | None = None
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.vector = b""
        self._hidden_states: list[bytes] = []
        self._num_hidden_states = 0
        self._num_reported = self.num_prompt_tokens
        self.next_report = self._num_reported + 1 if spec.report_interval else self.max_length
        """The length at which progress is next due. The first token never waits."""

    @property
    def metadata(self) -> dict[str, Any]:
        return self.spec.metadata

    @property
    def num_owed(self) -> int:
        """Tokens that are known, or being sampled, and have no KV yet."""
        known = self.num_computed + 1 if self.fed_by_device else len(self.token_ids)
        return min(known, self.max_computed) - self.num_computed

    @property
    def unscored(self) -> range:
        """The positions whose hidden states must still score the next prompt token."""
        wanted = self.spec.logprobs
        if wanted is None or wanted.prompt_start is None:
            return range(0)
        return range(wanted.prompt_start + len(self.prompt_logprobs), self.num_prompt_tokens - 1)

    @property
    def max_reusable(self) -> int:
        """How many tokens may come from the cache, which holds no hidden states."""
        if self._shuns_cache:
            return 0
        unscored = self.unscored
        limit = unscored.start if unscored else len(self.token_ids) - 1
        return min(limit, self._num_hidden_states) if self.spec.return_hidden_states else limit

    def add_hidden_states(self, start: int, states: list[bytes]) -> None:
        """After a retraction, some positions are computed a second time."""
        new = states[self._num_hidden_states - start :]
        self._hidden_states += new
        self._num_hidden_states += len(new)

    def report(self, ending: Ending | None = None) -> Progress:
        progress = Progress(
            self.id,
            self.token_ids[self._num_reported :].tolist(),
            self.cached_tokens,
            self.num_retractions,
            ending,
            vector=self.vector,
            draft_tally=self.draft_tally,
            cached_details=self.cached_details,
        )
        if self.spec.logprobs is not None:
            progress.logprobs, self.logprobs = self.logprobs, []
            if self._num_reported == self.num_prompt_tokens:
                progress.prompt_logprobs = self.prompt_logprobs
        if self._hidden_states:
            progress.hidden_states, self._hidden_states = self._hidden_states, []
        self._num_reported = len(self.token_ids)
        self.next_report = self._num_reported + self.spec.report_interval
        return progress


def _urgency(priority: int | None, sign: int) -> float:
    if not sign:
        return 0
    return -math.inf if priority is None else sign * priority
