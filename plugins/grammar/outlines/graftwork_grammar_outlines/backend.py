"""The provider."""

import json
import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from outlines_core import Index, Vocabulary  # type: ignore[import-untyped]
from outlines_core.json_schema import build_regex_from_schema  # type: ignore[import-untyped]

from graftwork.api import Grammar, GrammarBackend, GrammarContext, Matcher
from graftwork_grammar_outlines.automaton import Automaton
from graftwork_grammar_outlines.schemas import adapted

_OUTER_ANCHORS = re.compile(r"(\\.)|\A\^|\$\Z", re.DOTALL)


class OutlinesBackend(GrammarBackend):
    def __init__(self, context: GrammarContext) -> None:
        super().__init__(context)
        ids = defaultdict(list)
        for token_id, token in enumerate(context.tokens):
            if token:
                ids[token].append(token_id)
        self._opener_id = len(context.tokens)
        ids[b"\0"].append(self._opener_id)
        self._vocabulary = Vocabulary(context.end_token_id, dict(ids))
        self._whitespace = context.whitespace_pattern
        if self._whitespace is None:
            self._whitespace = rf"[ \t\n\r]{{0,{context.max_whitespace}}}"

    def compile(self, grammar: Grammar) -> bytes:
        if grammar.kind == "json_schema":
            schema = json.dumps(adapted(json.loads(grammar.text)), ensure_ascii=False)
            pattern = build_regex_from_schema(schema, f"(?:{self._whitespace})")
        else:
            pattern = _OUTER_ANCHORS.sub(r"\1", grammar.text)
            # Alone first, as the group below would make `a)(b` well formed.
            Index(pattern, Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)}))
        # Without \z the library can't get from one match to a longer one, as from 1 to 1.5. It
        # refuses a \z that may come first, so a token of our own opens the text.
        index = Index(rf"\x00(?:{pattern})\z", self._vocabulary)
        first = index.get_next_state(index.get_initial_state(), self._opener_id)
        if first is None:
            raise ValueError("no text matches it.")
        return Automaton.from_index(index, first, len(self.context.tokens)).to_bytes()

    def load(self, compiled: bytes) -> Callable[[], Matcher]:
        automaton = Automaton.from_bytes(compiled)
        return lambda: _Matcher(automaton)


class _Matcher(Matcher):
    def __init__(self, automaton: Automaton) -> None:
        self._automaton = automaton
        self._states = [0]

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        mask[:] = self._automaton.masks[self._automaton.menus[self._states[-1]]]

    def advance(self, token_id: int) -> bool:
        if (state := self._automaton.after(self._states[-1], token_id)) is not None:
            self._states.append(state)
        return state is not None

    def rollback(self, num_tokens: int) -> None:
        del self._states[len(self._states) - num_tokens :]
