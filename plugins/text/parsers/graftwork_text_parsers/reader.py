"""Lets a parser be written as if it had the whole text.

A parser is a generator that yields whenever its next decision needs text that hasn't come. No
decision can then depend on how the text was split.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from functools import cache
from itertools import groupby
from typing import TypeAlias, TypeVar

from graftwork.api import ParserStream, Piece, PieceKind

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_SLICE = 1024
"""A long text is fed in slices, since stepping back copies what is still unread."""


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._taken: list[str] = []

    def feed(self, text: str, *, ended: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, ended

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        if taken := self.since(mark):
            self._text, self._at = taken + self._text[self._at :], 0
        del self._taken[mark:]

    def forget(self) -> None:
        """Give up all marks."""
        self._taken.clear()

    def take(self, count: int) -> str:
        """Consume characters that have been looked at."""
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._taken.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def run(self, characters: re.Pattern[str], emit: Emit) -> Reading[None]:
        """Consume a run of one class of characters, which is written `[...]*`."""
        while True:
            match = characters.match(self._text, self._at)
            if match and match[0]:
                emit(self.take(len(match[0])))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.run(characters, parts.append)
        return "".join(parts)

    def skip_space(self) -> Reading[str]:
        return self.word(_SPACE)

    def accept(self, *literals: str) -> Reading[bool]:
        """Consume all of these, each after any white space, or else nothing."""
        mark = self.mark()
        for literal in literals:
            yield from self.skip_space()
            if not (yield from self.sees(literal)):
                self.rewind(mark)
                return False
            self.take(len(literal))
        return True

    def comes_next(self, literal: str) -> Reading[bool]:
        mark = self.mark()
        found = yield from self.accept(literal)
        self.rewind(mark)
        return found

    def until(self, markers: Sequence[str], emit: Emit) -> Reading[str | None]:
        """Consume the text ahead of the first marker, and say which it is. None at the end."""
        others = _all_but_initials(tuple(markers))
        while True:
            yield from self.run(others, emit)
            if not (yield from self.peek()):
                return None
            for marker in markers:
                if (yield from self.sees(marker)):
                    return marker
            emit(self.take(1))


@cache
def _all_but_initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = re.escape("".join({marker[0] for marker in markers}))
    return re.compile(f"[^{initials}]*" if initials else "(?s).*")


class ReadingStream(ParserStream):
    """A subclass writes `parse`, which reads to the end of the text."""

    def __init__(self) -> None:
        self.reader = Reader()
        self._pieces: list[Piece] = []
        self._space: list[str] = []
        self._parsing = self.parse()

    @abstractmethod
    def parse(self) -> Reading[None]: ...

    def push(self, text: str, *, final: bool = False) -> list[Piece]:
        for start in range(0, len(text), _SLICE):
            self.reader.feed(text[start : start + _SLICE], ended=False)
            next(self._parsing, None)
        if final:
            self.reader.feed("", ended=True)
            next(self._parsing, None)
        pieces, self._pieces = self._pieces, []
        runs = groupby(pieces, lambda piece: piece.kind)  # Arguments stand between any two calls.
        return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]

    def emit(self, kind: PieceKind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))

    def emit_trimmed(self, kind: PieceKind, text: str) -> None:
        """Hold white space back, since any that ends at a marker belongs to the format."""
        if body := text.rstrip():
            self.emit(kind, self.take_space() + body)
        self._space.append(text[len(body) :])

    def take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space
