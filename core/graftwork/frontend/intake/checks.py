"""Checks that all parts of a request share. No message repeats the caller's input at length."""

from array import array
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from graftwork.api import RequestError

T = TypeVar("T")

MAX_DATA_BYTES = 65536
MAX_DATA_DEPTH = 16


def plain(value: Any) -> Any:
    """An array, a tensor or one of their scalars as Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def convert(values: Mapping[str, Any], record: type[T]) -> T:
    """`values` as a record whose annotations they satisfy. None selects the default."""
    given = {name: plain(value) for name, value in values.items() if value is not None}
    try:
        return msgspec.convert(given, record)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).replace("`", "").rpartition("$.")
        problem = problem.partition(" - at ")[0]
        raise RequestError(f"{place} is invalid. {problem}." if problem else place) from None
    except UnicodeError:
        raise RequestError("Text must be valid Unicode, without lone surrogates.") from None


def check_ids(name: str, token_ids: Any, vocab_size: int) -> "array[int]":
    """The one range check for token ids, wherever in a request they are."""
    token_ids = plain(token_ids)
    try:
        if isinstance(token_ids, list | tuple):
            # The unsigned type refuses negatives. `fromlist` is twice as fast as the constructor.
            packed = array("I")
            packed.fromlist(token_ids if isinstance(token_ids, list) else list(token_ids))
            if not packed or np.frombuffer(packed, np.uint32).max() < vocab_size:
                return packed
    except (TypeError, OverflowError):
        pass
    raise RequestError(
        f"{name} must hold token ids: integers from 0 to {vocab_size - 1}, "
        f"as the vocabulary has {vocab_size} tokens."
    )


def portable(name: str, data: dict[str, Any] | None, max_bytes: int = MAX_DATA_BYTES) -> bytes:
    """`data` as MessagePack that is known to decode, so that it can't fail in the loop."""
    try:
        payload = msgspec.msgpack.encode(data, enc_hook=lambda value: value.tolist())
        if len(payload) <= max_bytes:
            copy = msgspec.msgpack.decode(payload, type=dict[str, Any] | None)
            if _depth(copy) <= MAX_DATA_DEPTH:
                return payload
    except (
        AttributeError,
        TypeError,
        ValueError,
        OverflowError,
        RecursionError,
        msgspec.MsgspecError,
    ):
        pass
    raise RequestError(
        f"{name} must be JSON data of at most {max_bytes} bytes, "
        f"nested at most {MAX_DATA_DEPTH} deep."
    )


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list | tuple) else 0


def refuse_unsupported(values: Mapping[str, Any]) -> None:
    """Refuse whichever of these is in use. Clients fill unused ones with nulls and empty lists."""
    for name, value in values.items():
        items = value if isinstance(value, list | tuple) else [value]
        if not all(map(is_blank, items)):
            raise RequestError(f"{name} is not supported by this engine. Leave it out.")


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, bool | str | list | tuple) and not value)
