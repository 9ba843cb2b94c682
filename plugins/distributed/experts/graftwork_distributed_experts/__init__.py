"""Brings tokens to the experts of other ranks, with the collectives of `torch.distributed`."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from graftwork.api import ExchangeContext, Provider, hookimpl, option

logger = logging.getLogger("graftwork")


@dataclass(frozen=True)
class AllToAllOptions:
    """The `all_to_all` token exchange."""

    deepep_mode: Literal["auto", "normal", "low_latency"] = option(
        "auto",
        "`normal` sends a token only to its experts' ranks, and turns graphs off. `low_latency` "
        "sends fixed sizes. `auto` is that in steps with a graph, and `normal` in others.",
    )


@hookimpl
def graftwork_token_exchanges() -> Iterator[Provider]:
    yield Provider(
        "none",
        "graftwork_distributed_experts.exchanges:Replicated",
        summary="Every rank sees every token, and the results are summed",
    )
    yield Provider(
        "all_to_all",
        "graftwork_distributed_experts.exchanges:AllToAll",
        summary="Each rank sends out a part of the tokens, and gets their results",
        options=AllToAllOptions,
    )
    for name in ("deepep", "mooncake"):
        yield Provider(name, partial(_stand_in, name), summary="all_to_all, with a warning")


def _stand_in(name: str, context: ExchangeContext) -> Any:
    if not context.ranks.rank:
        logger.warning("moe_a2a_backend=%s is not built in, so all_to_all stands in for it.", name)
    return context.build("all_to_all")
