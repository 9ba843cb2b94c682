"""Keeps out the bytes that the library takes for characters, although UTF-8 forbids them."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# Overlong forms, surrogates and what lies past U+10FFFF all show in their first two bytes.
_FORBIDDEN = re.compile(rb"\xe0[\x80-\x9f]|\xed[\xa0-\xbf]|\xf0[\x80-\x8f]|\xf4[\x90-\xbf]")
_LEADS = (b"\xe0", b"\xed", b"\xf0", b"\xf4")


def without_forbidden(tokens: Sequence[bytes]) -> list[bytes]:
    return [b"" if _FORBIDDEN.search(token) else token for token in tokens]


def sequels(tokens: Sequence[bytes]) -> dict[int, NDArray[np.int32]]:
    """For each token that ends in such a first byte, the mask of those that may follow it."""
    firsts = np.zeros(-(-len(tokens) // 32) * 32, np.uint8)
    firsts[: len(tokens)] = [token[0] if token else 0 for token in tokens]
    masks = {}
    for lead in _LEADS:
        fits = np.array([not _FORBIDDEN.match(lead + bytes([byte])) for byte in range(256)])
        masks[lead] = np.packbits(fits[firsts], bitorder="little").view(np.int32)
    return {i: masks[token[-1:]] for i, token in enumerate(tokens) if token.endswith(_LEADS)}
