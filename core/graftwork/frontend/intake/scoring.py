"""`score` as a `generate` call that draws one token and reads the labels' logprobs there."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from graftwork.api import EngineError, RequestError
from graftwork.frontend.intake.arguments import MAX_LOGPROBS
from graftwork.frontend.intake.checks import check_ids, convert, plain

# Spelt out, so that preferred_sampling_params can't change a score.
_UNALTERED = {
    "max_new_tokens": 1,
    "min_new_tokens": 0,
    "temperature": 0,
    "logit_bias": {},
    "n": 1,
}


class Scores(list[list[float]]):
    """`[item][label]`, both as the list of SGLang 0.5 and as the object of 1.0."""

    prompt_tokens: int

    @property
    def scores(self) -> list[list[float]]:
        return list(self)


class Scoring(Struct):
    query: str | list[Any]
    items: str | list[Any]
    label_token_ids: Annotated[list[Any], Meta(min_length=1, max_length=MAX_LOGPROBS)]
    apply_softmax: bool = False
    item_first: bool = False

    @classmethod
    def checked(cls, given: dict[str, Any], vocab_size: int) -> "Scoring":
        if any(given[name] is None for name in ("query", "items", "label_token_ids")):
            raise RequestError("Give query, items and label_token_ids.")
        scoring = convert({name: given[name] for name in cls.__struct_fields__}, cls)
        check_ids("label_token_ids", scoring.label_token_ids, vocab_size)
        return scoring

    def keywords(self) -> dict[str, Any]:
        """For `generate`."""
        query: Any = self.query
        is_text = isinstance(query, str)
        items = [self.items] if isinstance(self.items, str) else [plain(i) for i in self.items]
        if not items:
            raise RequestError("items is empty. Give at least one.")
        if not all(isinstance(item, str if is_text else list | tuple) for item in items):
            raise RequestError("query and each of items must all be text, or all be lists of ids.")
        items = items if is_text else [list(item) for item in items]
        prompts = [item + query if self.item_first else query + item for item in items]
        return {
            "prompt" if is_text else "input_ids": prompts,
            "sampling_params": _UNALTERED,
            "return_logprob": True,
            "token_ids_logprob": self.label_token_ids,
        }

    def read(self, results: Sequence[dict[str, Any]]) -> Scores:
        metas = [result["meta_info"] for result in results]
        if not all(meta["output_token_ids_logprobs"] for meta in metas):
            raise EngineError("The request was aborted before it was scored.")
        scores = Scores(self._probabilities(meta["output_token_ids_logprobs"][0]) for meta in metas)
        scores.prompt_tokens = sum(meta["prompt_tokens"] for meta in metas)
        return scores

    def _probabilities(self, entries: Sequence[tuple[float, int, None]]) -> list[float]:
        logprobs = [entry[0] for entry in entries]
        if not self.apply_softmax:
            return [math.exp(logprob) for logprob in logprobs]
        peak = max(logprobs)
        weights = [math.exp(logprob - peak) for logprob in logprobs]
        total = sum(weights)
        return [weight / total for weight in weights]
