"""The library's automaton as plain arrays.

The library holds the GIL while it reads or frees its own form, which would stall the step loop.
"""

import io
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from outlines_core import Index  # type: ignore[import-untyped]


@dataclass(frozen=True)
class Automaton:
    """States count from 0, the first. Those that allow the same tokens share a menu."""

    menus: NDArray[np.int32]
    """By state."""
    masks: NDArray[np.int32]
    """By menu."""
    token_ids: NDArray[np.int32]
    """Each menu's in ascending order, from its entry in `menu_starts`."""
    menu_starts: NDArray[np.int64]
    targets: NDArray[np.int32]
    """Where each token of a state's menu leads, from the state's entry in `target_starts`."""
    target_starts: NDArray[np.int64]

    @classmethod
    def from_index(cls, index: Index, first: int, vocab_size: int) -> Self:
        """`first` is one of the library's states."""
        states, numbers = [first], {first: 0}
        known: dict[bytes, int] = {}
        token_ids: list[NDArray[np.int32]] = []
        menus, masks, targets = [], [], []
        for state in states:
            ids = np.sort(np.array(index.get_allowed_tokens(state) or (), np.int32))
            ids = ids[ids < vocab_size]
            menus.append(menu := known.setdefault(ids.tobytes(), len(known)))
            if menu == len(token_ids):
                bits = np.zeros(-(-vocab_size // 32) * 32, bool)
                bits[ids] = True
                masks.append(np.packbits(bits, bitorder="little").view(np.int32))
                token_ids.append(ids)
            # The end token leads nowhere, so it stays in its state.
            reached = [index.get_next_state(state, id_) or state for id_ in ids.tolist()]
            for target in set(reached).difference(numbers):
                numbers[target] = len(states)
                states.append(target)
            targets.append(np.fromiter(map(numbers.__getitem__, reached), np.int32))
        return cls(
            np.array(menus, np.int32), np.stack(masks), *_joined(token_ids), *_joined(targets)
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as arrays:
            return cls(**arrays)

    def to_bytes(self) -> bytes:
        np.savez(file := io.BytesIO(), **vars(self))
        return file.getvalue()

    def after(self, state: int, token_id: int) -> int | None:
        menu = self.menus[state]
        ids = self.token_ids[self.menu_starts[menu] : self.menu_starts[menu + 1]]
        place = ids.searchsorted(np.int32(token_id))
        if place == len(ids) or ids[place] != token_id:
            return None
        return int(self.targets[self.target_starts[state] + place])


def _joined(rows: list[NDArray[np.int32]]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    return np.concatenate(rows), np.cumsum([0, *map(len, rows)])
