"""Turns a call that pools into checked requests, and their vectors into results."""

import logging
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from graftwork.api import Encoded, EngineError, RequestError
from graftwork.frontend.decoding import Decoder, Piece
from graftwork.frontend.intake.arguments import Arguments, PromptOptions, with_defaults
from graftwork.frontend.intake.checks import check_ids, convert, plain, refuse_unsupported
from graftwork.frontend.intake.common import Intake, blame, in_portions
from graftwork.frontend.intake.middleware import Chain
from graftwork.frontend.intake.sampling import SamplingParams
from graftwork.frontend.jobs import Job, Result, Sample
from graftwork.transport.messages import PoolingSpec, Progress, RequestSpec

logger = logging.getLogger("graftwork")

Task = Literal["encode", "classify", "rerank"]

_NO_SAMPLING = SamplingParams()
_TEXTS_AT_ONCE = 256


class _Options(Struct):
    dimensions: Annotated[int, Meta(ge=1, lt=2**31)] | None = None


class _VectorDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__(None, None, None, frozenset())

    def decode(self, progress: Progress) -> Piece:
        piece = super().decode(progress)
        piece.lists["vectors"] = [progress.vector] if progress.vector else []
        return piece


class Encoding:
    """One call. `given` holds the parameters of the `Engine` method that `task` names."""

    def __init__(self, given: Mapping[str, Any], intake: Intake, task: Task) -> None:
        if (info := intake.limits.pooling) is None:
            raise RequestError(
                "This model is loaded to generate text. For embeddings, start the engine with "
                "is_embedding (--is-embedding); to classify or rerank, load a model made for that."
            )
        refuse_unsupported({"image_data": given.get("image_data")})
        self._intake, self._info, self._config = intake, info, info.config
        self._given: Mapping[str, Any] = with_defaults(given)
        self._queries: list[str] | None = None
        self._task = task
        if task != "encode" and not self._config.labels:
            raise RequestError(
                f"This model gives embeddings. To {task}, load one for sequence classification."
            )
        if task == "rerank":
            self._queries, documents = _split_pairs(given["prompt"])
            self._given = {**self._given, "prompt": documents}
        self._dimensions = convert({"dimensions": given.get("dimensions")}, _Options).dimensions
        if self._dimensions and self._config.labels:
            raise RequestError("dimensions is for embeddings, and this model classifies.")
        if self._dimensions and self._dimensions > info.size:
            raise RequestError(f"dimensions can be at most {info.size}, the embedding's size.")
        self.arguments = Arguments(self._given)
        self._dp_rank = intake.pinning.rank(self.arguments.ranks)

    def pass_through(self, middleware: Chain) -> None:
        """Each text of a pair passes on its own, so that no middleware misses one."""
        self.arguments = Arguments(middleware.rewrite(self._given))
        if self._queries:
            self._queries = middleware.rewrite({**self._given, "prompt": self._queries})["prompt"]
            if not (self._queries and self.arguments.is_text):
                raise EngineError("The middleware must leave the texts of a pair as texts.")

    def new_job(self) -> Job:
        return Job(is_batch=self.arguments.is_batch, streamed=False, incremental=False)

    def portions(self) -> Iterator[list[Sample]]:
        return in_portions(self._samples())

    def read(self, results: Result | list[Result]) -> Any:
        return [*map(self._read, results)] if isinstance(results, list) else self._read(results)

    def _samples(self) -> Iterator[Sample]:
        arguments, limits = self.arguments, self._intake.limits
        each = arguments.per_prompt()
        for place, encoded in enumerate(self._tokenize()):
            with blame(place, arguments):
                options = next(each)
                self._intake.check_priority(options)
                if len(encoded.token_ids) > limits.max_request_tokens:
                    encoded = self._cut(place, encoded.token_ids)
                spec = self._spec(encoded.token_ids, encoded.token_types, options)
            rid = options.rid
            if rid and arguments.is_batch and arguments.shares_rid:
                rid += f"_{place}"
            yield Sample(place, rid, options.rid, spec, _NO_SAMPLING, _VectorDecoder())

    def _tokenize(self) -> Iterator[Encoded]:
        count = len(self.arguments.prompts)
        if self.arguments.is_text:
            for start in range(0, count, _TEXTS_AT_ONCE):
                yield from self._encode(range(start, min(count, start + _TEXTS_AT_ONCE)))
            return
        for place, ids in enumerate(self.arguments.prompts):
            with blame(place, self.arguments):
                checked = check_ids("The prompt", ids, self._intake.limits.vocab_size)
            yield Encoded(token_ids=checked.tolist())

    def _encode(self, places: Sequence[int], max_length: int | None = None) -> list[Encoded]:
        if (tokenizer := self._intake.tokenizer) is None:
            raise RequestError("Text needs a tokenizer, but skip_tokenizer_init is set.")

        def prepared(text: str) -> str:
            text = self._config.prefix + text
            return text.lower() if self._config.lower_case else text

        texts, queries = self.arguments.prompts, self._queries
        inputs = [
            (prepared(queries[i]), prepared(texts[i])) if queries else prepared(texts[i])
            for i in places
        ]
        return tokenizer.encode_inputs(inputs, max_length=max_length)

    def _cut(self, place: int, ids: Sequence[int]) -> Encoded:
        limits = self._intake.limits
        limit = limits.max_request_tokens
        option = "context_length" if limit == limits.context_length else "max_total_tokens"
        problem = f"The input has {len(ids)} tokens, over the limit of {limit} (see {option})."
        if self._intake.options.allow_auto_truncate:
            cut = Encoded(token_ids=ids[:limit])
            if self.arguments.is_text:
                [cut] = self._encode([place], limit)
            if len(cut.token_ids) <= limit:  # The special tokens alone may be more.
                logger.warning("%s It is cut to fit.", problem)
                return cut
        raise RequestError(f"{problem} Shorten it, or start the engine with allow_auto_truncate.")

    def _spec(self, ids: Sequence[int], types: Sequence[int], its: PromptOptions) -> RequestSpec:
        prompt = check_ids("The prompt", ids, self._intake.limits.vocab_size)
        if not prompt:
            raise RequestError("The prompt is empty. Give at least one token.")
        bidirectional = self._info.bidirectional
        while not bidirectional and len(prompt) > 1 and prompt[-1] == self._config.pad_token_id:
            prompt.pop()
        return RequestSpec(
            id=uuid.uuid4().hex,
            token_ids=prompt.tobytes(),
            max_new_tokens=0,
            pooling=PoolingSpec(
                length=len(prompt),
                token_types=bytes(types) if bidirectional else b"",
                uses_cache=self._info.uses_cache,
            ),
            report_interval=0,
            priority=its.priority,
            cache_namespace=its.cache_namespace,
            metadata=its.metadata,
            dp_rank=self._dp_rank,
        )

    def _read(self, result: Result) -> Result:
        meta = result["meta_info"]
        del meta["completion_tokens"], meta["reasoning_tokens"]
        if not (vectors := meta.pop("vectors")):
            raise EngineError("The request was aborted before it was encoded.")
        vector: Any = np.frombuffer(vectors[0], np.float32)
        if not np.isfinite(vector).all():
            raise EngineError("The model's result is not finite. Try a dtype with a wider range.")
        if self._dimensions and self._dimensions < len(vector):
            vector = vector[: self._dimensions]
            if self._info.normalizes:
                vector = vector / max(np.linalg.norm(vector), np.float32(1e-12))
        if self._task == "classify":
            probs = _activate(self._config.label_activation, vector).tolist()
            label = self._config.labels[vector.argmax()]
            return {"label": label, "probs": probs, "meta_info": meta}
        if self._task == "rerank":
            vector = _activate(self._config.pair_activation, vector).squeeze()
        return {"embedding": vector.tolist(), "meta_info": meta}


def _activate(name: str, logits: Any) -> Any:
    logits = np.asarray(logits, np.float64)
    match name:
        case "softmax":
            return np.exp(logits - np.logaddexp.reduce(logits))
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        case "tanh":
            return np.tanh(logits)
    return logits


def _split_pairs(pairs: Any) -> tuple[list[str], list[str]]:
    pairs = plain(pairs)
    if not isinstance(pairs, list | tuple) or not all(map(_is_pair, pairs)):
        raise RequestError("Give a list of [query, document] pairs, each of two strings.")
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _is_pair(pair: Any) -> bool:
    is_two = isinstance(pair, list | tuple) and len(pair) == 2
    return is_two and all(isinstance(text, str) for text in pair)
