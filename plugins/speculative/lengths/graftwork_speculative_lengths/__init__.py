"""How many tokens a step drafts."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import Provider, hookimpl, option


@dataclass(frozen=True)
class FixedOptions:
    """The length of drafts."""

    speculative_adaptive: bool = option(
        True, "Draft as many as pays, down to none. Off, always draft the most."
    )

    @property
    def no_speculative_adaptive(self) -> bool:
        return not self.speculative_adaptive


@hookimpl
def graftwork_draft_policies() -> Iterator[Provider]:
    yield Provider(
        "adaptive",
        f"{__name__}.policies:AdaptiveLength",
        summary="The length that has given the most tokens a second of late",
    )
    yield Provider(
        "fixed",
        f"{__name__}.policies:FixedLength",
        summary="Always the most that there is room for",
        options=FixedOptions,
        selected_by="no_speculative_adaptive",
    )
