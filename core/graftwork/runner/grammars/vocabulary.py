"""The model's tokens as grammars see them, and the bits that stand for them."""

from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from graftwork.transport.commands import SetVocabulary

Mask = NDArray[np.int32]

BITS = (np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.int32)


def allow(mask: Mask, token_ids: Iterable[int]) -> None:
    for token_id in token_ids:
        mask[token_id >> 5] |= BITS[token_id & 31]


def ban(mask: Mask, token_ids: Iterable[int]) -> None:
    for token_id in token_ids:
        mask[token_id >> 5] &= ~BITS[token_id & 31]


def allows(mask: Mask, token_id: int) -> bool:
    return bool(mask[token_id >> 5] & BITS[token_id & 31])


class Vocabulary:
    def __init__(self, given: SetVocabulary) -> None:
        self.end_id = given.end_token_id
        self.tokens = list(given.tokens)
        self.tokens[self.end_id] = b""
        self.num_words = -(-len(self.tokens) // 32)
        self._special_ids = [i for i in given.special_ids if i != self.end_id]
        self.overshoots = cache(self._overshoots)

    def empty_mask(self) -> Mask:
        return np.zeros(self.num_words, np.int32)

    def usable_in(self, text: str) -> Mask:
        """All but the special tokens that a grammar doesn't spell out, which decoding drops."""
        usable, spelled = np.ones(self.num_words * 32, bool), text.encode()
        usable[len(self.tokens) :] = False
        usable[[i for i in self._special_ids if self.tokens[i] not in spelled]] = False
        return np.packbits(usable, bitorder="little").view(np.int32)

    def _overshoots(self, marker: bytes) -> list[Mask]:
        """For each length of a begun `marker`, all tokens but those that run past its end."""
        masks = [np.full(self.num_words, -1, np.int32) for _ in marker]
        last = marker[-1]
        for token_id, token in enumerate(self.tokens):
            if last in token and last in (head := token[:-1]):
                for begun, mask in enumerate(masks):
                    if marker in marker[:begun] + head:
                        ban(mask, [token_id])
        return masks
