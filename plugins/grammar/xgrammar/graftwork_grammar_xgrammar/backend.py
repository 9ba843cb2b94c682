"""The provider."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import xgrammar
from numpy.typing import NDArray
from pydantic import ValidationError

from graftwork.api import Grammar, GrammarBackend, GrammarContext, Matcher
from graftwork_grammar_schemas import Subschema
from graftwork_grammar_xgrammar.schemas import adapted, patterns_in
from graftwork_grammar_xgrammar.utf8 import sequels, without_forbidden

_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")
# In a string with a length limit the library allows control characters, which JSON forbids.
_COUNTED_CHARACTER, _VALID_CHARACTER = r"[^\"\\\r\n]", r"[^\"\\\0-\x1f]"
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|.)")
_PLAIN_JSON = {"type": "json_schema", "style": "json", "max_whitespace_cnt": None}
_MAX_THREADS = 8
# Fewer masks take less time than starting the threads.
_MIN_PARALLEL = 16


class XGrammarBackend(GrammarBackend):
    def __init__(self, context: GrammarContext) -> None:
        super().__init__(context)
        self._vocabulary = xgrammar.TokenizerInfo(
            without_forbidden(context.tokens), stop_token_ids=[context.end_token_id]
        )
        self._sequels = sequels(context.tokens)
        self._threads = min(os.cpu_count() or 1, _MAX_THREADS)
        self._serial = xgrammar.BatchGrammarMatcher(1)
        self._parallel = xgrammar.BatchGrammarMatcher(self._threads)

    def compile(self, grammar: Grammar) -> bytes:
        try:
            return self._compile(grammar)
        except RuntimeError as error:
            raise ValueError(_LOG_PREFIX.sub("", str(error))) from None

    def _compile(self, grammar: Grammar) -> bytes:
        compiler = xgrammar.GrammarCompiler(
            self._vocabulary, max_threads=self._threads, cache_enabled=False
        )
        match grammar.kind:
            case "json_schema":
                compiled = compiler.compile_grammar(self._json(json.loads(grammar.text)))
            case "regex":
                compiled = compiler.compile_regex(grammar.text)
            case "ebnf":
                compiled = compiler.compile_grammar(grammar.text)
            case "structural_tag" if parts := grammar.formats():
                compiled = compiler.compile_structural_tag(self._format(parts))
            case "structural_tag":
                compiled = compiler.compile_structural_tag(self._tags(json.loads(grammar.text)))
        return str(compiled.serialize_json()).encode()

    def load(self, compiled: bytes) -> Callable[[], Matcher]:
        grammar = xgrammar.CompiledGrammar.deserialize_json(compiled.decode(), self._vocabulary)
        return lambda: _Matcher(xgrammar.GrammarMatcher(grammar), self._sequels)

    def fill_masks(self, matchers: Mapping[int, Matcher], masks: NDArray[np.int32]) -> None:
        batch = self._serial if len(matchers) < _MIN_PARALLEL else self._parallel
        ours = cast(Mapping[int, _Matcher], matchers)
        batch.batch_fill_next_token_bitmask([m.inner for m in ours.values()], masks, list(ours))
        for index, matcher in ours.items():
            if (sequel := matcher.sequel) is not None:
                masks[index] &= sequel

    def _json(self, schema: dict[str, Any]) -> str:
        """The schema as EBNF."""
        text = json.dumps(adapted(schema), ensure_ascii=False)
        for pattern in {p for part in Subschema.walk(schema) for p in patterns_in(part)}:
            _check_pattern(pattern)
        if longest := self.context.max_whitespace:
            grammar = xgrammar.Grammar.from_json_schema(text, max_whitespace_cnt=longest)
        else:
            grammar = xgrammar.Grammar.from_json_schema(
                text, any_whitespace=False, separators=(",", ":")
            )
        ebnf = str(grammar).replace(_COUNTED_CHARACTER, _VALID_CHARACTER)
        # The library prints \xdf, but would read a hex digit after that as part of the escape.
        return _ESCAPE.sub(lambda match: rf"\u00{match[1]}" if match[1] else match[0], ebnf)

    def _tags(self, tag: dict[str, Any]) -> str:
        tags = [
            {
                "type": "tag",
                "begin": structure["begin"],
                "content": {"type": "grammar", "grammar": self._json(structure["schema"])},
                "end": structure["end"],
            }
            for structure in tag["structures"]
        ]
        rules = {name: tag[name] for name in ("triggers", "at_least_one", "stop_after_first")}
        layout = {"type": "triggered_tags", "tags": tags, **rules}
        return json.dumps({"type": "structural_tag", "format": layout}, ensure_ascii=False)

    def _format(self, parts: list[dict[str, Any]]) -> str:
        """The first of `parts`, with the JSON in any of them held to the rules of all our JSON."""
        tag = {"type": "structural_tag", "format": parts[0]}
        _check_format(tag, parts)
        for part in parts:
            if "json_schema" not in part:
                continue
            schema = {} if part["json_schema"] is True else part["json_schema"]
            if all(part.get(name, plain) == plain for name, plain in _PLAIN_JSON.items()):
                part.clear()
                part |= {"type": "grammar", "grammar": self._json(schema)}
                continue
            part["json_schema"] = adapted(schema)
            if part["type"] == "json_schema" and part.get("max_whitespace_cnt") is None:
                part["max_whitespace_cnt"] = max(self.context.max_whitespace, 1)
        return json.dumps(tag, ensure_ascii=False)


def _check_format(tag: dict[str, Any], parts: list[dict[str, Any]]) -> None:
    """The library skips a field that it doesn't know."""
    try:
        known = xgrammar.StructuralTag.model_validate(tag).model_dump_json()
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    names = {name for part in Grammar("structural_tag", known).formats() for name in part}
    if unknown := {name for part in parts for name in part} - names:
        raise ValueError(f"None of its formats has a field {min(unknown)[:80]!r}.")


def _check_pattern(pattern: str) -> None:
    """Where its rule for JSON strings fails, the library falls back on one that breaks the JSON."""
    alone = xgrammar.Grammar.from_json_schema(json.dumps({"type": "string", "pattern": pattern}))
    if "json_string=true" not in str(alone):
        raise ValueError(
            f"xgrammar can't write the escapes that the pattern {pattern[:200]!r} needs. "
            "Leave that out, or start the engine with grammar_backend=llguidance."
        )


class _Matcher(Matcher):
    def __init__(
        self, inner: xgrammar.GrammarMatcher, sequels: Mapping[int, NDArray[np.int32]]
    ) -> None:
        self.inner = inner
        self._sequels = sequels
        self._taken = [-1]

    @property
    def sequel(self) -> NDArray[np.int32] | None:
        return self._sequels.get(self._taken[-1])

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        self.inner.fill_next_token_bitmask(mask[None])
        if (sequel := self.sequel) is not None:
            mask &= sequel

    def advance(self, token_id: int) -> bool:
        self._taken.append(token_id)
        return bool(self.inner.accept_token(token_id))

    def rollback(self, num_tokens: int) -> None:
        del self._taken[len(self._taken) - num_tokens :]
        self.inner.rollback(num_tokens)
