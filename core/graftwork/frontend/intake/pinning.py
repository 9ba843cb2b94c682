"""Checks what a caller says about the replica that is to serve a request."""

from collections.abc import Mapping
from typing import Any

from graftwork.api import RequestError
from graftwork.frontend.intake.checks import plain
from graftwork.registry import Setup
from graftwork.registry.settings import ReplicaOptions

RANK_NAMES = ("data_parallel_rank", "routed_dp_rank")


class Pinning:
    def __init__(self, setup: Setup) -> None:
        self.num_replicas = setup.get(ReplicaOptions).num_replicas
        if self.num_replicas > 1:
            setup.require(["balancer"])

    def rank(self, given: Mapping[str, Any]) -> int | None:
        """The replica that a call's parameters name, under either spelling."""
        rank = None
        for name in RANK_NAMES:
            if given[name] is None:
                continue
            value = plain(given[name])
            if type(value) is not int or not 0 <= value < self.num_replicas:
                raise RequestError(
                    f"{name} must be left out, or be an integer from 0 to "
                    f"{self.num_replicas - 1}, as dp_size is {self.num_replicas}."
                )
            if rank not in (None, value):
                raise RequestError(f"{' and '.join(RANK_NAMES)} disagree. Give only one.")
            rank = value
        return rank
