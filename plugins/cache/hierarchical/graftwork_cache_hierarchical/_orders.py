"""All that the two halves tell each other."""

from typing import Literal

from msgspec import Struct

Kind = Literal["save", "load", "join", "probe", "fetch", "store", "clear"]


class Order(Struct, array_like=True):
    """`save` and `load` copy between pages and slots, in order. Later steps wait for a `join`.

    `fetch` and `store` copy between slots and storage, `probe` looks there and `clear` empties it.
    """

    kind: Kind
    pages: list[int] = []
    slots: list[int] = []
    names: list[bytes] = []


Orders = dict[int, Order]
"""By id."""

Report = dict[int, int]
"""For each order that has ended, how many of its leading pages succeeded. For `clear`, 1 or 0."""
