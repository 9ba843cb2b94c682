"""The engine that finds a format's calls in a reply, and writes its grammar."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graftwork.api import CallRules, ParserContext, ParserStream, PieceKind, Tool, ToolParser
from graftwork_text_parsers.arguments import Syntax
from graftwork_text_parsers.layouts import ARGUMENTS, ID, NAME, ToolFormat, atoms_of
from graftwork_text_parsers.reader import Reading, ReadingStream

Atoms = tuple[str, ...]

_WORD = re.compile(r"[\w./-]*")
_MAX_REREAD = 512
"""A longer false start is text as a whole. Looking into it again would take quadratic time."""


class TableToolParser(ToolParser):
    def __init__(self, row: ToolFormat, context: ParserContext) -> None:
        super().__init__(context)
        self._row = row
        self._layouts: dict[str, list[Atoms]] = {}
        for atoms in map(atoms_of, row.layouts):
            self._layouts.setdefault(atoms[0], []).append(atoms)
        self._sequels = [atoms_of(layout) for layout in row.sequels]
        self.markers = (*row.layouts, *row.sequels, *row.syntax.markers)
        template = context.tokenizer.chat_template if context.tokenizer else ""
        signed = (calls for sign, calls in row.calls_by_sign.items() if sign in template)
        self._calls = next(signed, row.calls)

    def open(self, tools: Sequence[Tool]) -> ParserStream:
        return _CallStream(self._layouts, self._sequels, self._row.syntax, tools)

    def constrain(self, rules: CallRules) -> Mapping[str, Any]:
        structures, triggers = [], []
        for trigger, rest in self._calls.items():
            begin, end = (trigger + rest).replace(ID, "0").split(ARGUMENTS)
            for tool in rules.tools:
                opening = begin.replace(NAME, tool.name) + self._row.syntax.json_prefix
                structures.append({"begin": opening, "schema": tool.parameters, "end": end})
                triggers.append(trigger.replace(NAME, tool.name))
        tag = {
            "type": "structural_tag",
            "structures": structures,
            "triggers": list(dict.fromkeys(triggers)),
            "at_least_one": rules.required,
            "stop_after_first": not rules.parallel,
        }
        return {"structural_tag": json.dumps(tag, ensure_ascii=False)}

    def call_id(self, name: str, index: int) -> str:
        return self._row.call_id(name, index)


class _Call:
    """Reports a call once it has both a name and the start of its arguments, in either order."""

    def __init__(self, stream: ReadingStream) -> None:
        self._stream = stream
        self._early: list[str] = []
        self.name = ""
        self.is_reported = False

    def add(self, arguments: str) -> None:
        if not self.name:
            self._early.append(arguments)
            return
        if not self.is_reported:
            self.is_reported = True
            self._stream.take_space()
            self._stream.emit(PieceKind.CALL, self.name)
        self._stream.emit(PieceKind.ARGUMENTS, arguments)

    def finish(self) -> None:
        if self.name and not self.is_reported:
            self.add("".join(self._early) or "{}")


class _CallStream(ReadingStream):
    def __init__(
        self,
        layouts: Mapping[str, Sequence[Atoms]],
        sequels: Sequence[Atoms],
        syntax: Syntax,
        tools: Sequence[Tool],
    ) -> None:
        super().__init__()
        self._layouts, self._sequels, self._syntax = layouts, sequels, syntax
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._follows_call = False

    def parse(self) -> Reading[None]:
        reader, openers = self.reader, sorted(self._layouts, key=len, reverse=True)
        while opener := (yield from reader.until(openers, self._text)):
            if not (yield from self._any_of(self._layouts[opener])):
                self._text(reader.take(1))
            while self._follows_call:
                yield from reader.skip_space()
                if not (yield from self._any_of(self._sequels)):
                    self._follows_call = False
        self.emit(PieceKind.TEXT, self.take_space())

    def _text(self, text: str) -> None:
        self.emit_trimmed(PieceKind.TEXT, text)

    def _any_of(self, layouts: Iterable[Atoms]) -> Reading[bool]:
        """Whether anything was consumed."""
        reader = self.reader
        reader.forget()
        for atoms in layouts:
            if (yield from self._layout(atoms)):
                return True
            if len(tried := reader.since(0)) > _MAX_REREAD:
                self._text(tried)
                self._follows_call = False
                return True
            reader.rewind(0)
        return False

    def _layout(self, atoms: Atoms) -> Reading[bool]:
        reader, call = self.reader, _Call(self)
        for atom, following in zip(atoms, (*atoms[1:], "<"), strict=True):
            if atom == ARGUMENTS:
                schema = self._schemas.get(call.name, {})
                fits = yield from self._syntax.read(reader, schema, following, call.add)
                if fits:
                    call.finish()
            elif atom in (NAME, ID):
                yield from reader.skip_space()
                word = yield from reader.word(_WORD)
                fits = atom == ID or word in self._schemas
                call.name = word if atom == NAME else call.name
            else:
                fits = yield from reader.accept(atom)
            if not fits and not call.is_reported:
                return False
            if not fits:
                break  # The call stands, although its closing is amiss.
        call.finish()
        self._follows_call |= call.is_reported
        return True
