"""What every tool-call parser and reasoning parser must do."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from graftwork.api.parsers import (
    CallRules,
    ParserContext,
    ParserStream,
    Piece,
    PieceKind,
    ReasoningParser,
    Thinking,
    Tool,
    ToolParser,
)
from graftwork.testing.base import Contract

Call = tuple[str, dict[str, Any]]

_PROSE = 'If a < b, then {"x": [1, 2]} or [f(1)] <|not|> <tool> ◁ and "so" on. \n'


def parse(stream: ParserStream, parts: Iterable[str]) -> list[Piece]:
    """The pieces of a text that arrives in `parts`, with neighbours of a kind joined."""
    joined: list[Piece] = []
    pieces = [piece for part in parts for piece in stream.push(part)]
    for piece in pieces + stream.push("", final=True):
        if joined and joined[-1].kind is piece.kind is not PieceKind.CALL:
            piece = Piece(piece.kind, joined.pop().text + piece.text)
        joined.append(piece)
    return joined


def text_of(pieces: Sequence[Piece], kind: PieceKind = PieceKind.TEXT) -> str:
    return "".join(piece.text for piece in pieces if piece.kind is kind)


def calls_of(pieces: Sequence[Piece]) -> list[Call]:
    names = [piece.text for piece in pieces if piece.kind is PieceKind.CALL]
    arguments = [json.loads(piece.text) for piece in pieces if piece.kind is PieceKind.ARGUMENTS]
    return list(zip(names, arguments, strict=True))


def _check_splits(open_stream: Callable[[], ParserStream], text: str) -> None:
    whole = parse(open_stream(), [text])
    assert parse(open_stream(), text) == whole
    for offset in range(len(text)):
        assert parse(open_stream(), [text[:offset], text[offset:]]) == whole, offset


class ToolParserContract(Contract):
    """Also write `render`."""

    kind = "tool_parser"
    tools: ClassVar[Sequence[Tool]] = (
        Tool(
            name="get_weather",
            parameters={
                "type": "object",
                "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            },
        ),
        Tool(name="get", parameters={"type": "object", "properties": {}}),
    )
    """Those that the model is offered."""
    calls: ClassVar[Sequence[Call]] = (
        ("get_weather", {"city": 'Zürich }]) "<b>" \\ 東', "days": 12}),
        ("get", {}),
        ("get_weather", {"city": "42"}),
    )
    """Pairs of a name and its arguments, which the format must be able to write."""

    def render(self, calls: Sequence[Call]) -> str:
        """The reply in which the model makes these calls."""
        raise NotImplementedError

    def parser(self) -> ToolParser:
        """A new one."""
        parser: ToolParser = self.build(ParserContext())
        return parser

    def test_finds_each_call_and_keeps_the_text(self) -> None:
        for calls in (self.calls, *([call] for call in self.calls)):
            pieces = parse(self.parser().open(self.tools), ["Wait.\n" + self.render(calls)])
            assert (text_of(pieces).strip(), calls_of(pieces)) == ("Wait.", list(calls))

    def test_no_split_changes_the_result(self) -> None:
        parser = self.parser()
        _check_splits(lambda: parser.open(self.tools), "Wait.\n" + self.render(self.calls[:2]))

    def test_a_reply_may_be_cut_off_anywhere(self) -> None:
        parser, text = self.parser(), self.render(self.calls[:1])
        for end in range(len(text)):
            whole = parse(parser.open(self.tools), [text[:end]])
            assert parse(parser.open(self.tools), text[:end]) == whole
            assert whole or not text[:end].strip()

    def test_what_only_resembles_a_call_stays_text(self) -> None:
        parser, call = self.parser(), self.render(self.calls[1:2])
        starts = [call[:end] + "§ " for end in range(1, call.index("get") + 1)]
        for text in (_PROSE, *starts):
            assert parse(parser.open(self.tools), text) == [Piece(PieceKind.TEXT, text)]

    def test_text_is_released_before_the_reply_ends(self) -> None:
        assert text_of(self.parser().open(self.tools).push("Let me see")) == "Let me see"

    def test_an_unknown_function_is_not_called(self) -> None:
        pieces = parse(self.parser().open(self.tools), [self.render([("gone", {"a": "b"})])])
        assert not calls_of(pieces)
        assert "gone" in text_of(pieces)

    def test_reads_all_that_its_structural_tag_allows(self) -> None:
        parser, arguments = self.parser(), self.calls[0][1]
        constraint = parser.constrain(CallRules(tools=self.tools[:1], required=True)) or {}
        for form in json.loads(constraint.get("structural_tag", "{}")).get("structures", ()):
            assert form["schema"] == self.tools[0].parameters
            call = form["begin"] + json.dumps(arguments) + form["end"]
            pieces = parse(parser.open(self.tools), [call, call])
            assert (text_of(pieces), calls_of(pieces)) == ("", [self.calls[0]] * 2)

    def test_calls_get_distinct_ids(self) -> None:
        assert len({self.parser().call_id("get", index) for index in range(20)}) == 20


class ReasoningParserContract(Contract):
    kind = "reasoning_parser"

    def parser(self) -> ReasoningParser:
        """A new one."""
        parser: ReasoningParser = self.build(ParserContext())
        return parser

    def test_separates_thinking_however_it_is_split(self) -> None:
        parser = self.parser()
        thought = f"Is {parser.end_marker[:-1]} the end?\n\nNo."
        answer = f"Write {parser.start_marker} and {parser.end_marker}."
        rest = f"\n{thought}\n{parser.end_marker}{parser.answer_marker}{answer}"
        for state, text in (
            (Thinking.OPEN, rest),
            (Thinking.OPEN, parser.start_marker + rest),
            (Thinking.POSSIBLE, parser.start_marker + rest),
        ):
            pieces = parse(parser.open(state), [text])
            assert text_of(pieces, PieceKind.THOUGHT).strip() == thought
            assert text_of(pieces) == answer
            _check_splits(lambda state=state: parser.open(state), text)  # type: ignore[misc]

    def test_what_only_resembles_thinking_stays_text(self) -> None:
        parser = self.parser()
        start, end = parser.start_marker, parser.end_marker
        for text in (_PROSE, f" Say {start}a{end}", *(start[:n] for n in range(1, len(start)))):
            assert parse(parser.open(Thinking.POSSIBLE), text) == [Piece(PieceKind.TEXT, text)]
        assert text_of(parse(parser.open(Thinking.CLOSED), f"{start}a{end}")) == f"{start}a{end}"

    def test_thoughts_and_text_are_released_before_the_reply_ends(self) -> None:
        parser = self.parser()
        stream = parser.open(Thinking.OPEN)
        assert text_of(stream.push("Hmm, so"), PieceKind.THOUGHT) == "Hmm, so"
        assert text_of(stream.push(f"{parser.end_marker}{parser.answer_marker}Yes")) == "Yes"

    def test_thinking_that_is_cut_off_is_still_thinking(self) -> None:
        pieces = parse(self.parser().open(Thinking.OPEN), "Hmm, so")
        assert pieces == [Piece(PieceKind.THOUGHT, "Hmm, so")]

    def test_a_prompt_can_open_the_thinking(self) -> None:
        parser = self.parser()
        assert parser.state_after(f"Hello {parser.start_marker}\n") is Thinking.OPEN
        assert parser.state_after(f"What is {parser.start_marker} for?") is not Thinking.OPEN
