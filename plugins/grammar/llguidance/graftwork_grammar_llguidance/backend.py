"""The provider."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from graftwork.api import Grammar, GrammarBackend, GrammarContext, Matcher
from graftwork_grammar_llguidance.lark import to_lark

_MAX_THREADS = 8
# Fewer masks take less time than waking the threads.
_MIN_PARALLEL = 8


class LLGuidanceBackend(GrammarBackend):
    def __init__(self, context: GrammarContext) -> None:
        super().__init__(context)
        vocabulary = _Vocabulary(context.tokens, context.end_token_id)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary))
        self._whitespace = context.whitespace_pattern
        if self._whitespace is None and context.max_whitespace:
            self._whitespace = rf"[ \t\n\r]{{1,{context.max_whitespace}}}"

    def compile(self, grammar: Grammar) -> bytes:
        """The library can't serialize what it builds, so this is a trial for `load` to repeat."""
        lark = to_lark(grammar, self._whitespace)
        if warnings := self._start(lark).get_grammar_warnings():
            raise ValueError("; ".join(warnings))
        return lark.encode()

    def load(self, compiled: bytes) -> Callable[[], Matcher]:
        start = self._start(compiled.decode())
        return lambda: _Matcher(start.deep_copy(), self.context.end_token_id)

    def fill_masks(self, matchers: Mapping[int, Matcher], masks: NDArray[np.int32]) -> None:
        if len(matchers) < _MIN_PARALLEL:
            super().fill_masks(matchers, masks)
        else:
            pairs = [(cast(_Matcher, matcher).inner, index) for index, matcher in matchers.items()]
            fill_next_token_bitmask_par(self._executor, pairs, masks)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(min(os.cpu_count() or 1, _MAX_THREADS))

    def _start(self, lark: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


class _Matcher(Matcher):
    def __init__(self, inner: LLMatcher, end_token_id: int) -> None:
        self.inner = inner
        self._end_token_id = end_token_id
        self._has_ended = False

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        self.inner.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)

    def advance(self, token_id: int) -> bool:
        if token_id != self._end_token_id:
            return self.inner.consume_token(token_id)
        # A matcher that has run into one of the library's limits offers the end token too.
        self._has_ended = True
        return not self.inner.is_error() and self.inner.is_accepting()

    def rollback(self, num_tokens: int) -> None:
        if num_tokens:
            self.inner.rollback(num_tokens - self._has_ended)
            self._has_ended = False


class _Vocabulary:
    """What `TokenizerWrapper` reads. No grammar of ours allows a token that it calls special."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes], end_token_id: int) -> None:
        self.eos_token_id = end_token_id
        self.special_token_ids = [i for i, token in enumerate(tokens) if not token]
        self.tokens = [token or b"<[%d]>" % i for i, token in enumerate(tokens)]
        self._by_byte = {token[0]: i for i, token in enumerate(tokens) if len(token) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._by_byte[byte] for byte in text if byte in self._by_byte]
