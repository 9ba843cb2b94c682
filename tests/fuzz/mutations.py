"""Spoils sound inputs a little, so that a parser gets far into them before it meets the harm."""

import copy
import json
from contextlib import contextmanager

SMALL_VALUES = [None, True, False, -1, 0, 1, 3, 0.5, "", "a", "1", "é😊", [], {}, [[]], [None]]
SMALL_VALUES += [[1], ["a"], [{}], {"a": 1}, {"type": None}]
VALUES = [*SMALL_VALUES, 2**31, 2**63, -(2**64), 10**400, 1e308, 1e-320, "\0", "\ud83d", "a" * 300]
FRAGMENTS = [*"\"'\\{}[]()<>,:-#&*!?|%=\n\r\t \0", "\r\n", "\ufeff", "\u2028", "é", "😊", "null"]
FRAGMENTS += ["NaN", "1e999", "9" * 5000, "\\ud83d", "\\u0000", "[" * 2000, '{"a":' * 2000]
_BYTES = [b"\xff", b"\0", b"\x80", b"\xff" * 8, b"\0" * 8, b"\xff\xfe", b"\xed\xa0\xbd"]


def spoil(rng, whole, fragments=FRAGMENTS):
    """Text or bytes, with parts cut, repeated, replaced or added."""
    if isinstance(whole, bytes):
        fragments = [*_BYTES, *map(str.encode, fragments), *(rng.randbytes(1) for _ in range(9))]
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(whole))
        end, fragment = start + rng.randint(1, 12), rng.choice(fragments)
        whole = whole[:start] + rng.choice(
            [
                whole[:0],
                whole[end:],
                whole[start:end] + whole[start:],
                whole[rng.randint(0, len(whole)) :],
                fragment + whole[start:],
                fragment + whole[start:],
                fragment + whole[start + len(fragment) :],
                fragment + whole[start + len(fragment) :],
            ]
        )
    return whole


def spoil_data(rng, data, values=VALUES):
    """A copy of JSON data, with members dropped, or replaced by odd values or by each other."""
    data = copy.deepcopy(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (places := list(_places(data))):
            break
        (parent, key), (other, its_key) = rng.choices(places, k=2)
        match rng.randrange(6):
            case 0:
                del parent[key]
            case 1:
                parent[key] = copy.deepcopy(other[its_key])
            case 2 if isinstance(parent, dict) and isinstance(other, dict):
                parent[its_key] = copy.deepcopy(other[its_key])
            case _:
                parent[key] = copy.deepcopy(rng.choice(values))
    return data


def spoil_json(rng, data):
    """As bytes, with the harm in either the data or its spelling."""
    if rng.random() < 0.3:
        return spoil(rng, json.dumps(data).encode())
    return json.dumps(spoil_data(rng, data)).encode()


def split(rng, text):
    cuts = sorted(rng.randint(0, len(text)) for _ in range(rng.randint(1, 20)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@contextmanager
def trying(given, refusal=()):
    """`refusal` is the error that may answer the input. Any other failure shows the input."""
    try:
        yield
    except refusal:
        pass
    except Exception as error:
        error.add_note(f"The input was {given!r:.3000}")
        raise


def _places(data):
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    for key in keys:
        yield data, key
        yield from _places(data[key])
