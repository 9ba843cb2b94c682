"""Builds the tool-call and reasoning parsers: the engine's own, and others by name."""

import logging
from collections.abc import Sequence
from typing import Any

from graftwork.api import ConfigurationError, RequestError, Tokenizer
from graftwork.api.parsers import ParserContext, ReasoningParser, Thinking, ToolParser
from graftwork.registry import Setup
from graftwork.registry.discovery import Entry
from graftwork.registry.kinds import KINDS
from graftwork.registry.settings import ProviderOptions

logger = logging.getLogger("graftwork")

_PROMPT_TAIL = 2048
"""The tokens in which the start of the model's turn is looked for."""


class ThinkingCount:
    """Counts a reply's tokens up to the one that completes the end marker, if it thinks at all."""

    def __init__(self, tokenizer: Tokenizer, parser: ReasoningParser, state: Thinking) -> None:
        self._tokenizer = tokenizer
        self._start, self._end = parser.start_marker.encode(), parser.end_marker.encode()
        self._state = state
        self._tail = b""
        self._seen = self._total = 0

    def after(self, token_ids: Sequence[int]) -> int:
        for token_id in token_ids:
            if self._state is Thinking.CLOSED:
                break
            self._take(self._tail + self._tokenizer.token_bytes(token_id))
        return self._total

    def _take(self, text: bytes) -> None:
        self._seen += 1
        if self._state is Thinking.POSSIBLE:
            self._tail = text = text.lstrip()
            if not text.startswith(self._start):
                self._state = Thinking.POSSIBLE if self._start.startswith(text) else Thinking.CLOSED
                return
            text = text.removeprefix(self._start)
        self._state = Thinking.CLOSED if self._end in text else Thinking.OPEN
        self._total, self._tail = self._seen, text[-len(self._end) :]


class Parsers:
    """`tool` and `reasoning` are those that the options chose, if any."""

    def __init__(self, setup: Setup, tokenizer: Tokenizer | None) -> None:
        self._setup = setup
        self._tokenizer = tokenizer
        self._built: dict[Entry, Any] = {}
        self.names: dict[str, str | None] = {}
        """Internal. What each of the two options came to."""
        self.tool: ToolParser | None = self._chosen("tool_parser")
        self.reasoning: ReasoningParser | None = self._chosen("reasoning_parser")

    def tool_named(self, name: str) -> ToolParser:
        parser: ToolParser = self._named("tool_parser", name)
        return parser

    def reasoning_named(self, name: str) -> ReasoningParser:
        parser: ReasoningParser = self._named("reasoning_parser", name)
        return parser

    def thinking_after(self, prompt_ids: Sequence[int]) -> Thinking:
        if self.reasoning is None or self._tokenizer is None:
            return Thinking.CLOSED
        tail = self._tokenizer.decode(list(prompt_ids[-_PROMPT_TAIL:]), skip_special_tokens=False)
        return self.reasoning.state_after(tail)

    def _chosen(self, kind: str) -> Any:
        option = str(KINDS[kind].option)
        name = getattr(self._setup.get(ProviderOptions), option)
        if name and self._tokenizer is None:
            raise ConfigurationError(f"{option} needs a tokenizer, but skip_tokenizer_init is set.")
        entry = self._detect(kind) if name == "auto" else self._setup.named(kind)
        if name and not entry:
            logger.warning("%s=auto found no known format in the chat template.", option)
        self.names[option] = entry.name if entry else None
        return self._build(entry) if entry else None

    def _named(self, kind: str, name: str) -> Any:
        try:
            entry = self._detect(kind) if name == "auto" else self._setup.lookup(kind, name)
        except ConfigurationError as error:
            raise RequestError(str(error)) from None
        if entry is None:
            raise RequestError(f"No {KINDS[kind].label} fits the chat template. Name one.")
        return self._build(entry)

    def _detect(self, kind: str) -> Entry | None:
        self._setup.require([kind])
        template = self._tokenizer.chat_template if self._tokenizer else ""
        fitting = [
            entry
            for entry in self._setup.registry.entries(kind)
            if not entry.problem and entry.handles(template)
        ]
        if len(fitting) > 1:
            raise ConfigurationError(
                f"More than one {KINDS[kind].label} fits the chat template: "
                f"{', '.join(entry.name for entry in fitting)}. Set {KINDS[kind].option} to one."
            )
        return next(iter(fitting), None)

    def _build(self, entry: Entry) -> Any:
        if entry not in self._built:
            self._built[entry] = self._setup.build(entry, ParserContext(tokenizer=self._tokenizer))
        return self._built[entry]
