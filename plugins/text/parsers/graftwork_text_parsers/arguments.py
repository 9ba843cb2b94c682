"""The three ways in which models write arguments. Each is read into a JSON object.

Tags and Python can also hold that object itself, which is what a grammar has the model write.
"""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from graftwork_text_parsers.reader import Emit, Reader, Reading
from graftwork_text_parsers.values import BAD_LITERAL, to_json, typed_json, types_of

_JSON_FILLER = re.compile(r'[^][{}"<`]*')
_PYTHON_FILLER = re.compile(r"""[^][(){}"']*""")
_IN_QUOTES = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}
_KEY = re.compile(r'[^<>"\n]*')
_JSON_WORDS = {"true": True, "false": False, "null": None}


class Syntax(ABC):
    json_prefix: ClassVar[str] = ""
    """What goes ahead of a JSON object in this syntax."""

    @property
    def markers(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def read(
        self, reader: Reader, schema: Mapping[str, Any], closer: str, emit: Emit
    ) -> Reading[bool]:
        """False, with nothing emitted, if these are no arguments. `closer` follows them."""


class Json(Syntax):
    def read(
        self, reader: Reader, schema: Mapping[str, Any], closer: str, emit: Emit
    ) -> Reading[bool]:
        yield from reader.skip_space()
        first = yield from reader.peek()
        if first == "{":
            yield from _json_object(reader, emit)
            return True
        if first == '"':
            parts: list[str] = []
            yield from _quoted(reader, parts.append)
            return _emit_encoded("".join(parts), emit)
        return (yield from reader.accept("null")) or (yield from reader.comes_next(closer))


@dataclass(frozen=True)
class Tags(Syntax):
    before_key: str
    after_key: tuple[str, ...]
    after_value: str
    padded: bool = False
    """A value has a line break on each side, which is no part of it."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.before_key, *self.after_key, self.after_value

    def read(
        self, reader: Reader, schema: Mapping[str, Any], closer: str, emit: Emit
    ) -> Reading[bool]:
        yield from reader.skip_space()
        if (yield from reader.peek()) == "{":
            yield from _json_object(reader, emit)
            return True
        separator = "{"
        while (key := (yield from self._key(reader))) is not None:
            emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            yield from self._value(reader, types_of(schema, key), emit)
        if separator == "{":
            return (yield from reader.comes_next(closer))
        # A call that was cut off must not look whole.
        yield from reader.skip_space()
        if (yield from reader.peek()):
            emit("}")
        return True

    def _key(self, reader: Reader) -> Reading[str | None]:
        mark = reader.mark()
        if (yield from reader.accept(self.before_key)):
            key = yield from reader.word(_KEY)
            if (yield from reader.accept(*self.after_key)):
                return key.strip()
        reader.rewind(mark)
        return None

    def _value(self, reader: Reader, types: set[str], emit: Emit) -> Reading[None]:
        if self.padded and (yield from reader.sees("\n")):
            reader.take(1)
        ends = ["\n" + self.after_value, self.after_value] if self.padded else [self.after_value]
        if types == {"string"}:
            emit('"')
            end = yield from reader.until(ends, lambda text: emit(_escaped(text)))
            emit('"' if end else "")
        else:
            parts: list[str] = []
            end = yield from reader.until(ends, parts.append)
            emit(typed_json("".join(parts), types))
        reader.take(len(end or ""))


class Python(Syntax):
    """Keywords with literal values. Only its end shows that such text is a call."""

    json_prefix = "**"

    def read(
        self, reader: Reader, schema: Mapping[str, Any], closer: str, emit: Emit
    ) -> Reading[bool]:
        if (yield from reader.accept("**")):
            return (yield from Json().read(reader, schema, closer, emit))
        parts: list[str] = []
        depth = 0
        while True:
            yield from reader.run(_PYTHON_FILLER, parts.append)
            character = yield from reader.peek()
            if not character:
                return False
            if character in "'\"":
                yield from _python_string(reader, character, parts.append)
            elif character in "([{" or depth:
                depth += 1 if character in "([{" else -1
                parts.append(reader.take(1))
            else:
                return character == ")" and _emit_keywords("".join(parts), emit)


def _json_object(reader: Reader, emit: Emit) -> Reading[None]:
    """Passes the text on as it is. One that lacks a brace ends at the next marker."""
    depth = 0
    while (character := (yield from reader.peek())) not in ("", "<", "`"):
        if character == '"':
            yield from _quoted(reader, emit)
        else:
            depth += 1 if character in "{[" else -1
            emit(reader.take(1))
            if not depth:
                return
        yield from reader.run(_JSON_FILLER, emit)


def _quoted(reader: Reader, emit: Emit) -> Reading[None]:
    quote = reader.take(1)
    emit(quote)
    while True:
        yield from reader.run(_IN_QUOTES[quote], emit)
        emit(character := reader.take(1))
        if character != "\\":
            return
        yield from reader.peek()
        emit(reader.take(1))


def _python_string(reader: Reader, quote: str, emit: Emit) -> Reading[None]:
    if not (yield from reader.sees(quote * 3)):
        yield from _quoted(reader, emit)
        return
    emit(reader.take(3))
    while (yield from reader.until([quote * 3, "\\"], emit)) == "\\":
        emit(reader.take(1))
        yield from reader.peek()
        emit(reader.take(1))
    emit(reader.take(3))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _emit_encoded(string: str, emit: Emit) -> bool:
    """Some models copy OpenAI, and put the object in a string."""
    try:
        value = json.loads(json.loads(string) or "{}")
        text = to_json(value)
    except BAD_LITERAL:
        return False
    if isinstance(value, dict):
        emit(text)
    return isinstance(value, dict)


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _emit_keywords(source: str, emit: Emit) -> bool:
    try:
        call = ast.parse(f"f({source})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            return False
        emit(to_json({k.arg: ast.literal_eval(_JsonWords().visit(k.value)) for k in call.keywords}))
    except BAD_LITERAL:
        return False
    return True
