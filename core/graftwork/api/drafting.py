"""The contract for deciding how much each step drafts. It affects speed alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from graftwork.api.providers import Context


@dataclass(frozen=True, kw_only=True)
class DraftPolicyContext(Context):
    max_drafts: int
    """The most for one request in one step."""


@dataclass(frozen=True, kw_only=True)
class DraftOffer:
    num_requests: int
    """Those that the step decodes: at least one."""
    room: int
    """How many drafts it can hold in all, which may be none."""


@dataclass(frozen=True, kw_only=True)
class DraftQuota:
    """The two numbers' product is at most the offer's `room`."""

    length: int
    """At most `max_drafts`. With 0 the step has none, and can overlap with its neighbours."""
    num_requests: int
    """How many get that length, in turns: at most the offer's. Limits or pages may allow less."""


@dataclass(frozen=True, kw_only=True)
class CommittedStep:
    num_requests: int
    """Those that it decoded. A step that reads prompts may have none."""
    seconds: float | None = None
    """Since the step before, unless that says nothing of what this one cost."""
    asked: bool = False
    """Whether its quota had a length."""
    length: int = 0
    """The most that any request was granted."""
    drafted: Sequence[int] = ()
    """How many the proposer found, for each request that was granted any."""
    accepted: Sequence[int] = ()
    """How many of each of those were right."""


class DraftPolicy(ABC):
    """Called in every step, on the loop's thread. Once it has failed, nothing more is drafted."""

    def __init__(self, context: DraftPolicyContext) -> None:
        self.context = context

    @abstractmethod
    def choose(self, offer: DraftOffer) -> DraftQuota:
        """For the next step. It may be asked more than once, and then the last answer holds."""

    def observe(self, step: CommittedStep) -> None:  # noqa: B027
        """Told of each step in turn, with drafts or without."""
