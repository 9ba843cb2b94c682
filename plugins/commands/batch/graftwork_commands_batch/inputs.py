"""Reads the file of requests."""

import hashlib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from graftwork.api import ConfigurationError

CustomId = str | int


@dataclass(frozen=True)
class Request:
    line: int
    custom_id: CustomId
    url: str
    body: bytes


@dataclass(frozen=True)
class BadLine:
    line: int
    custom_id: CustomId | None
    code: str
    reason: str

    @property
    def message(self) -> str:
        return f"Line {self.line}: {self.reason}"


@dataclass(frozen=True)
class Input:
    items: list[Request | BadLine]
    """One for each line that isn't blank."""
    digest: str
    """Of those lines and their numbers, whatever the encoding and the line ends."""


def read_input(path: str) -> Input:
    """All at once, so that a change to the file can't reach a run that has begun."""
    digest = hashlib.sha256()
    items: list[Request | BadLine] = []
    first_uses: dict[CustomId, int] = {}
    for number, text in _lines(path):
        if not items and re.match(r"\[\s*(\{|$)|\{$", text):
            raise ConfigurationError(
                f"Line {number} of {path} opens a JSON array or an indented object. "
                "Write each request as one object on a line of its own."
            )
        line = text.encode(errors="surrogateescape")
        digest.update(b"%d %b\n" % (number, line))
        item = _parse(number, line)
        if item.custom_id is not None:
            first = first_uses.setdefault(item.custom_id, number)
            if first != number:
                # Without the id, so that a reader who looks results up by it finds the first.
                reason = f"custom_id {item.custom_id!r} is already used on line {first}."
                item = BadLine(number, None, "duplicate_custom_id", reason)
        items.append(item)
    if not items:
        raise ConfigurationError(f"{path} holds no requests. Write one JSON object a line.")
    return Input(items, digest.hexdigest()[:32])


def _lines(path: str) -> Iterator[tuple[int, str]]:
    try:
        data = Path(path).expanduser().read_bytes()
        # A byte that isn't UTF-8 spoils only its own line.
        file = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape")
        for number, line in enumerate(file, 1):
            if text := line.lstrip("\ufeff").strip():  # Joined files keep their BOMs.
                yield number, text
    except OSError as error:
        raise ConfigurationError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise ConfigurationError(f"Can't read {path}: {error}. Save it as UTF-8.") from None


def _parse(number: int, line: bytes) -> Request | BadLine:
    try:
        value = msgspec.json.decode(line.decode())
    except UnicodeDecodeError:
        return BadLine(number, None, "invalid_json_line", "not UTF-8. Save the file as UTF-8.")
    except (msgspec.DecodeError, RecursionError) as error:
        return BadLine(number, None, "invalid_json_line", f"{error}.")
    custom_id = None
    try:
        fields = _fields(value, "the request")
        if type(fields.get("custom_id")) not in (str, int):
            raise ValueError("custom_id is missing, or is not a string.")
        custom_id = fields["custom_id"]
        return Request(number, custom_id, _url(fields), _body(fields))
    except (ValueError, RecursionError) as error:
        return BadLine(number, custom_id, "invalid_request", str(error))


def _url(fields: dict[str, Any]) -> str:
    if (method := str(fields.get("method") or "POST")).upper() != "POST":
        raise ValueError(f"method must be POST, not {method[:20]!r}.")
    url = fields.get("url")
    if not (isinstance(url, str) and re.fullmatch(r"/generate|/v1(/[a-z_]+)+", url)):
        raise ValueError("url must be a route such as /v1/chat/completions or /v1/completions.")
    return url


def _body(fields: dict[str, Any]) -> bytes:
    body = _fields(fields.get("body"), "body")
    if body.get("stream"):
        raise ValueError("a batch can't stream. Leave `stream` out.")
    return msgspec.json.encode(body)


def _fields(value: Any, name: str) -> dict[str, Any]:
    """With `max-tokens` and `maxTokens` as `max_tokens`, since routes skip keys they don't know."""
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object.")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        spelling = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key.strip()).lower()
        if fields.setdefault(spelling, item) != item:
            raise ValueError(f"{name} gives {spelling[:80]} twice, with different values.")
    return fields
