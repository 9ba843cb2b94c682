"""What the leader tells the other ranks, which act on it in order."""

from typing import Any

from msgspec import Struct

from graftwork.scheduler.plan import StepPlan
from graftwork.transport.commands import Command


class _Order(Struct, tag=True, array_like=True):
    pass


class Step(_Order):
    plan: StepPlan


class Pages(_Order):
    """Enter the plan's pages in the tables, and run nothing."""

    plan: StepPlan


class Perform(_Order):
    """Answered with a verdict, as are `Finish`, `CheckGate` and `Load`."""

    command: Command


class Finish(_Order):
    """Do the rest of the oldest command that had to wait for requests to end."""


class CheckGate(_Order):
    """Say why this rank could serve no request, if that is so."""


class Transfer(_Order):
    """For a cache tier's mover. Answered with a report."""

    orders: Any


class Parcel(_Order):
    """Take part in copying these pages to or from the leader's transfer buffer."""

    pages: list[int]
    inbound: bool


class Load(_Order):
    key: str
    """Unlike an adapter's name, it is never used again."""
    path: str


class Seat(_Order):
    """From now on, plans mean this adapter by this slot."""

    key: str
    slot: int


class Unload(_Order):
    key: str


Order = Step | Pages | Perform | Finish | CheckGate | Transfer | Parcel | Load | Seat | Unload
