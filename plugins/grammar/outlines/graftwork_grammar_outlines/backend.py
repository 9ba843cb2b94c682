"""The provider."""

import json
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from outlines_core import Guide, Index, Vocabulary  # type: ignore[import-untyped]
from outlines_core.json_schema import build_regex_from_schema  # type: ignore[import-untyped]

from graftwork.api.grammar import Grammar, GrammarBackend, GrammarContext, Matcher
from graftwork_grammar_outlines.schemas import adapted

_MAX_ROLLBACK = 64


class OutlinesBackend(GrammarBackend):
    def __init__(self, context: GrammarContext) -> None:
        super().__init__(context)
        ids = defaultdict(list)
        for token_id, token in enumerate(context.tokens):
            if token:
                ids[token].append(token_id)
        self._vocabulary = Vocabulary(context.end_token_id, dict(ids))
        self._whitespace = context.whitespace_pattern
        if self._whitespace is None:
            self._whitespace = rf"[ \t\n\r]{{0,{context.max_whitespace}}}"

    def compile(self, grammar: Grammar) -> bytes:
        pattern = grammar.text
        if grammar.kind == "json_schema":
            schema = json.dumps(adapted(json.loads(grammar.text)), ensure_ascii=False)
            pattern = build_regex_from_schema(schema, f"(?:{self._whitespace})")
        _, (binary,) = Index(pattern, self._vocabulary).__reduce__()
        return bytes(binary)

    def load(self, compiled: bytes) -> Callable[[], Matcher]:
        index = Index.from_binary(compiled)
        return lambda: _Matcher(index, self.context.end_token_id)


class _Matcher(Matcher):
    def __init__(self, index: Index, end_token_id: int) -> None:
        self._index = index
        self._guide = Guide(index, _MAX_ROLLBACK)
        self._end_token_id = end_token_id
        self._token_ids: list[int] = []
        self._has_ended = False

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        self._guide.write_mask_into(mask.ctypes.data, mask.size, mask.itemsize)

    def advance(self, token_id: int) -> bool:
        if token_id == self._end_token_id:
            self._has_ended = True
            return bool(self._guide.is_finished())
        try:
            self._guide.advance(token_id, return_tokens=False)
        except ValueError:
            return False
        self._token_ids.append(token_id)
        return True

    def rollback(self, num_tokens: int) -> None:
        if num_tokens and self._has_ended:
            num_tokens, self._has_ended = num_tokens - 1, False
        del self._token_ids[len(self._token_ids) - num_tokens :]
        if num_tokens <= self._guide.get_allowed_rollback():
            self._guide.rollback_state(num_tokens)
            return
        self._guide = Guide(self._index, _MAX_ROLLBACK)
        for token_id in self._token_ids:
            self._guide.advance(token_id, return_tokens=False)
