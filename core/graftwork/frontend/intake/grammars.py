"""Checks a request's grammar and thinking budget. Nothing is compiled here."""

import json
from functools import lru_cache
from typing import get_args

from msgspec.structs import replace

from graftwork.api import Capability, RequestError, Tokenizer
from graftwork.api.grammar import Grammar, GrammarKind, GrammarProvider
from graftwork.api.parsers import Thinking
from graftwork.frontend.intake.grammar_text import as_text, read_grammar
from graftwork.frontend.intake.sampling import SamplingParams
from graftwork.frontend.parsers import Parsers
from graftwork.registry import Entry, Setup, catalog
from graftwork.registry.grammars import grammar_backend
from graftwork.transport.commands import SetVocabulary
from graftwork.transport.messages import GuideSpec, RequestSpec, ThinkingSpec

_GRAMMARS_KEPT = 64


class GrammarMenu:
    """Used from many threads at once."""

    def __init__(
        self, setup: Setup, tokenizer: Tokenizer | None, parsers: Parsers, eos: frozenset[int]
    ) -> None:
        self.backend = grammar_backend(setup)
        self._installed = [e for e in setup.registry.entries("grammar") if not e.problem]
        self._tokenizer = tokenizer
        self._parsers = parsers
        self._eos = eos
        self._checked = lru_cache(_GRAMMARS_KEPT)(self._check)
        self._markers = lru_cache(maxsize=None)(self._encode)

    def vocabulary(self, vocab_size: int) -> SetVocabulary | None:
        """What the step loop must be told before the first request, if anything."""
        if not (self._tokenizer and self._eos and (self.backend or self._parsers.reasoning)):
            return None
        special = sorted(i for i in {*self._tokenizer.special_ids, *self._eos} if i < vocab_size)
        own = [token_id for token_id in self._tokenizer.eos_token_ids if token_id in self._eos]
        tokens = list(self._tokenizer.vocabulary(vocab_size))
        return SetVocabulary(tokens, special, min(own or self._eos))

    def named_in(self, params: SamplingParams) -> tuple[Grammar, ...]:
        given = {kind: getattr(params, kind) for kind in get_args(GrammarKind)}
        kinds = [kind for kind, value in given.items() if value not in (None, "")]
        if params.thinking_budget is not None and not self._parsers.reasoning:
            raise RequestError("thinking_budget needs an engine with a reasoning_parser.")
        if len(forms := [kind for kind in kinds if kind != "structural_tag"]) > 1:
            raise RequestError(f"{' and '.join(forms)} exclude each other. Give only one.")
        if kinds and self._tokenizer is None:
            raise RequestError(f"{kinds[0]} needs a tokenizer, but skip_tokenizer_init is set.")
        if (kinds or params.thinking_budget is not None) and not self._eos:
            raise RequestError("Grammars and thinking budgets need a model with an EOS token.")
        grammars = tuple(self._checked(kind, as_text(kind, given[kind])) for kind in kinds)
        if len(grammars) > 1 and grammars[-1].formats():
            raise RequestError(f"Put {kinds[0]} within the structural_tag's format, not beside it.")
        if len(grammars) > 1 and not json.loads(grammars[-1].text)["at_least_one"]:
            raise RequestError(
                f"{kinds[0]} would have no effect beside a structural_tag that allows any text. "
                "Give only one, or set at_least_one in the tag to allow either."
            )
        return grammars

    def guided(
        self,
        spec: RequestSpec,
        grammars: tuple[Grammar, ...],
        params: SamplingParams,
        state: Thinking,
    ) -> RequestSpec:
        """`spec`, held to one of its grammars and to its thinking budget."""
        if not grammars and params.thinking_budget is None:
            return spec
        thinking = self._thinking(state, params.thinking_budget)
        if not grammars:
            return replace(spec, guide=GuideSpec(thinking=thinking)) if thinking else spec
        # A grammar with nothing left to say must end, so it takes over these two rules.
        least = spec.max_new_tokens if params.ignore_eos else spec.sampling.min_new_tokens
        stop_ids = spec.sampling.stop_token_ids or self._eos
        return replace(
            spec,
            sampling=replace(spec.sampling, min_new_tokens=0, stop_token_ids=stop_ids),
            guide=GuideSpec(grammars=grammars, thinking=thinking, min_new_tokens=least),
        )

    def _thinking(self, state: Thinking, budget: int | None) -> ThinkingSpec | None:
        parser = self._parsers.reasoning
        if parser is None or state == Thinking.CLOSED:
            return None
        return ThinkingSpec(
            start_ids=self._markers(parser.start_marker) if state == Thinking.POSSIBLE else (),
            end_ids=self._markers(parser.end_marker),
            end_marker=parser.end_marker.encode(),
            answer_ids=self._markers(parser.answer_marker),
            budget=budget,
        )

    def _encode(self, marker: str) -> tuple[int, ...]:
        assert self._tokenizer
        ids = self._tokenizer.encode([marker], add_special_tokens=False)[0]
        # SentencePiece puts a space ahead of a text.
        return tuple(ids[1:] if ids and not self._tokenizer.token_bytes(ids[0]).strip() else ids)

    def _check(self, kind: GrammarKind, text: str) -> Grammar:
        if self.backend is None:
            way_out = (
                "grammar_backend is none. Start the engine without that"
                if self._installed
                else f"none is installed. Install {' or '.join(catalog.packages_with('grammar'))}"
            )
            raise RequestError(f"{kind} needs a grammar backend, but {way_out}.")
        grammar = read_grammar(kind, text)
        if problem := _objection(self.backend, grammar):
            able = [entry.name for entry in self._installed if not _objection(entry, grammar)]
            way_out = (
                f"Leave that out, or start the engine with grammar_backend={' or '.join(able)}."
                if able
                else "No installed backend can take this grammar. Leave that out."
            )
            raise RequestError(
                f"The grammar backend {self.backend.name} can't enforce {problem}. {way_out}"
            )
        return grammar


def _objection(entry: Entry, grammar: Grammar) -> str | None:
    provider = entry.provider
    if grammar.formats() and Capability.TAG_FORMATS not in provider.capabilities:
        return "this format of a structural_tag"
    return provider.objection(grammar) if isinstance(provider, GrammarProvider) else None
