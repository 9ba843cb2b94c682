"""The contracts for finding thinking and tool calls in a reply. Both run in the front end."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from graftwork.api.providers import Context
from graftwork.api.text import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ParserContext(Context):
    """For `auto`, a parser's record is asked whether it `handles` the chat template's source."""

    tokenizer: Tokenizer | None = None


class PieceKind(StrEnum):
    TEXT = "text"
    THOUGHT = "thought"
    CALL = "call"
    """The whole name of a function, which starts a call."""
    ARGUMENTS = "arguments"
    """More of the latest call's JSON object. A call without arguments has `{}`."""


@dataclass(frozen=True)
class Piece:
    kind: PieceKind
    text: str


class ParserStream(ABC):
    """One reply. Once neighbours of a kind are joined, its pieces don't depend on its splits."""

    @abstractmethod
    def push(self, text: str, *, final: bool = False) -> list[Piece]:
        """Add text, and get what is now certain. `final` releases the rest. Takes any text."""


class Thinking(StrEnum):
    """Where a prompt leaves the model."""

    OPEN = "open"
    """It is thinking, until it writes `end_marker`."""
    POSSIBLE = "possible"
    """It thinks if it begins with `start_marker`, and otherwise answers at once."""
    CLOSED = "closed"
    """All that follows is the answer."""


class ReasoningParser(ABC):
    """Called from several threads at once."""

    start_marker: str
    end_marker: str
    """Each may be a special token, or take several tokens."""
    answer_marker: str = ""
    """What the model writes ahead of an answer that is no tool call."""

    def __init__(self, context: ParserContext) -> None:
        self.context = context

    @abstractmethod
    def state_after(self, prompt: str) -> Thinking:
        """`prompt` is the end of a rendered prompt, with its special tokens; empty if unknown."""

    @abstractmethod
    def open(self, state: Thinking) -> ParserStream:
        """Start a stream of thoughts, and then text."""


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    """The JSON schema of its arguments."""


@dataclass(frozen=True, kw_only=True)
class CallRules:
    tools: Sequence[Tool]
    """All that may be called, each with the schema to enforce."""
    required: bool = False
    """The reply must begin with a call."""
    parallel: bool = True
    """If not, the reply ends with its first call."""


class ToolParser(ABC):
    """Called from several threads at once."""

    markers: Collection[str] = ()
    """Texts that it must see. Special tokens within them are left in the reply."""

    def __init__(self, context: ParserContext) -> None:
        self.context = context

    @abstractmethod
    def open(self, tools: Sequence[Tool]) -> ParserStream:
        """Start a stream of text and calls. Whatever is no call to one of `tools` stays text."""

    def constrain(self, rules: CallRules) -> Mapping[str, Any] | None:
        """The sampling parameters that enforce `rules`, or None if none can."""
        return None

    def call_id(self, name: str, index: int) -> str:
        """An id that the chat template accepts. `index` counts the chat's earlier calls."""
        return f"call_{uuid.uuid4().hex[:24]}"
