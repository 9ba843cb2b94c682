"""What a request may have to wait for before it can run."""

from typing import Protocol

from graftwork.transport.messages import Ending, RequestSpec


class Prerequisite(Protocol):
    """Its work goes on elsewhere, and none of its methods block."""

    @property
    def busy(self) -> bool:
        """Whether it works on a request that it holds. The scheduler is not at rest meanwhile."""

    def prepare(self, spec: RequestSpec) -> bool:
        """Start on what the request needs. False holds it until `take_prepared` names it."""

    def take_prepared(self) -> list[tuple[str, Ending | None]]:
        """The held requests that need no longer wait, each with its ending if it can't run."""

    def forget(self, spec: RequestSpec) -> None:
        """The request has ended, whether or not it came as far as `prepare`."""
