"""Turns a `generate` call into checked requests. Nothing is submitted from here."""

import logging
import random
import uuid
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from graftwork.api import Detokenizer, RequestError, TextRequest, Tokenizer
from graftwork.frontend.arguments import MAX_LOGPROBS, Arguments, CallOptions, PromptOptions
from graftwork.frontend.checks import check_ids
from graftwork.frontend.decoding import Decoder, LogprobTable, OutputText
from graftwork.frontend.jobs import Job, Sample
from graftwork.frontend.sampling import SamplingParams, parse_params, sample_seed, sampling_spec
from graftwork.registry.settings import FrontendOptions
from graftwork.transport.messages import Limits, LogprobSpec, RequestSpec, SamplingSpec

logger = logging.getLogger("graftwork")

MAX_EXPANDED_SAMPLES = 2**18
"""The most requests that `n` may turn one batch into."""


@dataclass(frozen=True)
class _Settings:
    """All that is checked before a prompt is tokenized."""

    options: PromptOptions
    params: SamplingParams
    sampling: SamplingSpec
    scored_ids: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Intake:
    """Used from many threads at once."""

    limits: Limits
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer | None
    detokenizer: Detokenizer | None
    options: FrontendOptions
    preferred_params: Mapping[str, Any]
    has_priorities: bool
    seeds: random.Random

    def prepare(self, arguments: Arguments) -> Job:
        call = arguments.call
        self._need_tokenizer("return_text_in_logprobs", call.return_text_in_logprobs)
        settings = self._all_settings(arguments)
        n = _samples_per_prompt(settings)
        is_list = arguments.is_batch or n > 1
        samples: list[Sample] = []
        for place, (ids, its) in enumerate(zip(self._tokenize(arguments), settings, strict=True)):
            with _blame(place, arguments):
                prompt = check_ids("The prompt", ids, self.limits.vocab_size)
                template = self._template(prompt, its, call)
                for j in range(n):
                    spec = self._instance(template, its.params.sampling_seed, j)
                    rid = its.options.rid
                    if rid and (n > 1 or (is_list and arguments.shares_rid)):
                        rid += f"_{len(samples) if arguments.shares_rid else j}"
                    decoder = self._decoder(spec, prompt, its, call)
                    samples.append(Sample(len(samples), rid, its.options.rid, spec, decoder))
        incremental = call.incremental
        if incremental is None:
            incremental = self.options.incremental_streaming_output
        return Job(samples, is_list=is_list, streamed=call.stream, incremental=incremental)

    def _all_settings(self, arguments: Arguments) -> list[_Settings]:
        settings: list[_Settings] = []
        for place, options in enumerate(arguments.per_prompt()):
            if settings and settings[-1].options is options:
                settings.append(settings[-1])
            else:
                with _blame(place, arguments):
                    settings.append(self._settings(options))
        return settings

    def _settings(self, options: PromptOptions) -> _Settings:
        vocab_size = self.limits.vocab_size
        params = parse_params(options.sampling_params, self.preferred_params)
        self._need_tokenizer("stop", params.stop)
        self._need_tokenizer("stop_regex", params.stop_regex)
        if options.priority is not None and not self.has_priorities:
            raise RequestError("priority needs an engine with enable_priority_scheduling.")
        if options.top_logprobs_num > (limit := min(vocab_size, MAX_LOGPROBS)):
            raise RequestError(f"top_logprobs_num can be at most {limit}.")
        scored_ids = check_ids("token_ids_logprob", options.token_ids_logprob, vocab_size)
        sampling = sampling_spec(params, vocab_size, self.eos_token_ids)
        return _Settings(options, params, sampling, tuple(scored_ids))

    def _need_tokenizer(self, name: str, used: object) -> None:
        if used and self.tokenizer is None:
            raise RequestError(f"{name} needs a tokenizer, but skip_tokenizer_init is set.")

    def _tokenize(self, arguments: Arguments) -> Sequence[Any]:
        if not arguments.is_text:
            return arguments.prompts
        if self.tokenizer is None:
            raise RequestError("Give input_ids instead of text, as skip_tokenizer_init is set.")
        special = arguments.call.add_special_tokens
        return self.tokenizer.encode(arguments.prompts, add_special_tokens=special)

    def _template(self, prompt: "array[int]", its: _Settings, call: CallOptions) -> RequestSpec:
        """What the samples of one prompt share. May shorten `prompt`."""
        params, options = its.params, its.options
        if call.stream:
            report_interval = params.stream_interval or self.options.stream_interval
        else:
            report_interval = 1 if params.stop or params.stop_regex else 0
        max_new_tokens = self._fit(prompt, its)
        return RequestSpec(
            id="",
            token_ids=prompt.tobytes(),
            max_new_tokens=max_new_tokens,
            sampling=replace(
                its.sampling, min_new_tokens=min(params.min_new_tokens, max_new_tokens)
            ),
            logprobs=_logprob_spec(its, len(prompt)),
            report_interval=report_interval,
            priority=options.priority,
            cache_namespace=options.cache_namespace,
            metadata=options.metadata,
        )

    def _fit(self, prompt: "array[int]", its: _Settings) -> int:
        """How many tokens may follow `prompt`. A limit that the caller didn't set gives way."""
        if not prompt:
            raise RequestError("The prompt is empty. Give at least one token.")
        limit, wanted = self.limits.max_request_tokens, its.params.max_new_tokens
        is_firm = wanted is not None and "max_new_tokens" in its.options.sampling_params
        promised = (wanted or 0) if is_firm else its.params.min_new_tokens
        if len(prompt) + promised > limit:
            problem = _too_long(len(prompt), promised, self.limits)
            if not self.options.allow_auto_truncate:
                raise RequestError(f"{problem} Shorten the prompt or ask for fewer tokens.")
            logger.warning("%s It is cut to fit.", problem)
            del prompt[max(1, limit - (wanted != 0)) :]
        room = limit - len(prompt)
        return room if wanted is None else min(wanted, room)

    def _instance(self, template: RequestSpec, seed: int | None, sample: int) -> RequestSpec:
        seed = self.seeds.getrandbits(63) if seed is None else sample_seed(seed, sample)
        sampling = replace(template.sampling, seed=seed)
        return replace(template, id=uuid.uuid4().hex, sampling=sampling)

    def _decoder(
        self, spec: RequestSpec, prompt: "array[int]", its: _Settings, call: CallOptions
    ) -> Decoder:
        params, text, table = its.params, None, None
        if self.tokenizer and self.detokenizer:
            request = TextRequest(
                prompt_ids=prompt if call.continues_prompt else (),
                stop=params.stop,
                stop_regex=params.stop_regex,
                keep_stop=params.no_stop_trim,
                skip_special_tokens=params.skip_special_tokens,
                spaces_between_special_tokens=params.spaces_between_special_tokens,
            )
            text = OutputText(self.tokenizer, self.detokenizer, request)
        if spec.logprobs:
            start = its.options.logprob_start_len
            speller = self.tokenizer if call.return_text_in_logprobs else None
            table = LogprobTable(spec.logprobs, prompt[start:] if start >= 0 else (), speller)
        ignored = self.eos_token_ids if params.ignore_eos else frozenset()
        return Decoder(text, table, ignored)


@contextmanager
def _blame(place: int, arguments: Arguments) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if len(arguments.prompts) == 1:
            raise
        raise RequestError(f"Item {place} of the batch: {error}") from None


def _samples_per_prompt(settings: Sequence[_Settings]) -> int:
    n = settings[0].params.n
    if any(its.params.n != n for its in settings):
        raise RequestError("n must be the same for every prompt of a batch.")
    if n > 1 and n * len(settings) > MAX_EXPANDED_SAMPLES:
        raise RequestError(f"n times the number of prompts can be at most {MAX_EXPANDED_SAMPLES}.")
    return n


def _logprob_spec(its: _Settings, prompt_length: int) -> LogprobSpec | None:
    if not its.options.return_logprob:
        return None
    start = its.options.logprob_start_len
    if start > prompt_length:
        raise RequestError(f"logprob_start_len is {start}, past the {prompt_length} prompt tokens.")
    return LogprobSpec(
        prompt_start=start if 0 <= start < prompt_length - 1 else None,
        num_top=its.options.top_logprobs_num,
        token_ids=its.scored_ids,
    )


def _too_long(prompt_length: int, new_tokens: int, limits: Limits) -> str:
    total = prompt_length + new_tokens
    if total >= limits.context_length:
        bound = f"must stay below the context length of {limits.context_length}"
    else:
        bound = f"the KV pool holds {limits.pool_tokens} (see max_total_tokens)"
    return f"{prompt_length} prompt tokens and {new_tokens} new ones come to {total}, but {bound}."
