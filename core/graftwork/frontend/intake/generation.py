"""Turns a `generate` call into checked requests. Nothing is submitted from here."""

import logging
import uuid
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from graftwork.api import RequestError, TextRequest
from graftwork.api.failures import name_of
from graftwork.api.grammar import Grammar
from graftwork.api.parsers import Thinking
from graftwork.frontend.decoding import Decoder, HiddenTable, LogprobTable, OutputText
from graftwork.frontend.intake.arguments import MAX_LOGPROBS, Arguments, PromptOptions
from graftwork.frontend.intake.checks import check_ids
from graftwork.frontend.intake.common import Intake, blame, in_portions
from graftwork.frontend.intake.images import CallImages
from graftwork.frontend.intake.input_embeds import embeds_spec
from graftwork.frontend.intake.sampling import (
    SamplingParams,
    check_bounds,
    parse_params,
    sample_seed,
    sampling_spec,
)
from graftwork.frontend.jobs import Job, Sample
from graftwork.frontend.parsers import ThinkingCount
from graftwork.transport.messages import (
    ImageSpec,
    Limits,
    LogprobSpec,
    ProcessorSpec,
    RequestSpec,
    SamplingSpec,
)

logger = logging.getLogger("graftwork")

# The step loop handles them all at once, while other requests wait.
MAX_PROMPT_LOGPROBS = 2**20
MAX_EXPANDED_SAMPLES = 2**18
"""The most requests that `n` may turn one batch into."""


@dataclass(frozen=True)
class _Settings:
    """All that is checked before a prompt is tokenized."""

    options: PromptOptions
    params: SamplingParams
    sampling: SamplingSpec
    scored_ids: tuple[int, ...]
    processors: ProcessorSpec | None
    grammars: tuple[Grammar, ...]


class Generation:
    """One call. `given` holds the parameters of `Engine.generate`."""

    def __init__(self, given: Mapping[str, Any], intake: Intake) -> None:
        self.arguments = arguments = Arguments(given)
        self._intake, self._call = intake, arguments.call
        # Held here so that `name_failure` finds them, should they return nonsense.
        self._tokenizer, self._detokenizer = intake.tokenizer, intake.detokenizer
        if intake.limits.pooling:
            raise RequestError(
                "This model is loaded to embed or classify, and can't generate text. Use encode, "
                "classify or rerank, or their routes, such as /v1/embeddings."
            )
        self._need_tokenizer("return_text_in_logprobs", self._call.return_text_in_logprobs)

    def new_job(self) -> Job:
        call, is_batch = self._call, self.arguments.is_batch
        incremental = call.incremental
        if incremental is None:
            incremental = self._intake.options.incremental_streaming_output
        return Job(is_batch=is_batch, streamed=call.stream, incremental=incremental)

    def portions(self) -> Iterator[list[Sample]]:
        return in_portions(self._samples())

    def _samples(self) -> Iterator[Sample]:
        intake, arguments = self._intake, self.arguments
        images = CallImages(intake.images)
        dp_rank = intake.pinning.rank(arguments.ranks)
        settings: Iterable[_Settings] = self._all_settings()
        what = "The prompt"
        if arguments.is_text:
            what += f", as {name_of(self._tokenizer)} encodes it,"
            settings = list(settings)  # Nothing is tokenized for a call that these will refuse.
        for place, (ids, its) in enumerate(zip(self._tokenize(), settings, strict=True)):
            with blame(place, arguments):
                prompt = check_ids(what, ids, intake.limits.vocab_size)
                sources = arguments.images[place] if arguments.images else ()
                placed = self._input_embeds(place, its) or images.place(prompt, sources)
                template = self._template(prompt, placed, its)
                thinking = intake.parsers.thinking_after(prompt)
                template = intake.grammars.guided(template, its.grammars, its.params, thinking)
                n, group = its.params.n, its.options.rid
                if intake.pinning.num_replicas > 1:
                    family = uuid.uuid4().hex if n > 1 else ""
                    template = replace(template, dp_rank=dp_rank, family=family)
                for j in range(n):
                    index, rid = place * n + j, group
                    if rid and (n > 1 or (arguments.is_batch and arguments.shares_rid)):
                        rid += f"_{index if arguments.shares_rid else j}"
                    spec = self._instance(template, its.params.sampling_seed, j)
                    spec = intake.pairing.half(spec, arguments, place, j, n)
                    decoder = self._decoder(spec, prompt, its, thinking)
                    sample = Sample(index, rid, group, spec, its.params, decoder)
                    if self._call.return_prompt_token_ids:
                        sample.report_prompt(prompt.tolist())
                    yield sample

    def _input_embeds(self, place: int, its: _Settings) -> tuple[ImageSpec, ...]:
        intake, arguments = self._intake, self.arguments
        if not arguments.input_embeds:
            return ()
        if arguments.images:
            raise RequestError("input_embeds is the whole prompt. Leave out image_data.")
        if its.options.return_logprob and its.options.logprob_start_len >= 0:
            raise RequestError("input_embeds has no tokens to score. Leave out logprob_start_len.")
        vectors = arguments.input_embeds[place]
        if len(vectors) + (its.params.max_new_tokens != 0) > intake.limits.max_request_tokens:
            raise RequestError(f"{_too_long(len(vectors), 1, intake.limits)} Send fewer vectors.")
        return (embeds_spec(vectors, intake.limits.embedding_width, intake.images.max_bytes),)

    def _all_settings(self) -> Iterator[_Settings]:
        arguments = self.arguments
        each, last = arguments.per_prompt(), None
        for place in range(count := len(arguments.prompts)):
            with blame(place, arguments):
                options = next(each)
                if last is None or last.options is not options:
                    settings = self._settings(options)
                    _check_n(settings.params.n, (last or settings).params.n, count)
                    last = settings
            yield last

    def _settings(self, options: PromptOptions) -> _Settings:
        intake = self._intake
        vocab_size = intake.limits.vocab_size
        params = parse_params(options.sampling_params, intake.preferred_params)
        check_bounds(params, intake.options)
        self._need_tokenizer("stop", params.stop)
        self._need_tokenizer("stop_regex", params.stop_regex)
        intake.check_priority(options)
        if options.lora_path and not intake.takes_adapters:
            raise RequestError(
                "An adapter, in lora_path or a model's name, needs an engine with enable_lora."
            )
        if options.return_hidden_states and not intake.options.enable_return_hidden_states:
            raise RequestError(
                "return_hidden_states needs an engine with enable_return_hidden_states."
            )
        if options.top_logprobs_num > (limit := min(vocab_size, MAX_LOGPROBS)):
            raise RequestError(f"top_logprobs_num can be at most {limit}.")
        scored_ids = check_ids("token_ids_logprob", options.token_ids_logprob, vocab_size)
        sampling = sampling_spec(params, vocab_size, intake.eos_token_ids)
        processors = intake.processors.spec(options, params.custom_params)
        grammars = intake.grammars.named_in(params)
        return _Settings(options, params, sampling, tuple(scored_ids), processors, grammars)

    def _need_tokenizer(self, name: str, used: object) -> None:
        if used and self._tokenizer is None:
            raise RequestError(f"{name} needs a tokenizer, but skip_tokenizer_init is set.")

    def _tokenize(self) -> Sequence[Any]:
        arguments, tokenizer = self.arguments, self._tokenizer
        if not arguments.is_text:
            return arguments.prompts
        if tokenizer is None:
            raise RequestError("Give input_ids instead of text, as skip_tokenizer_init is set.")
        special = self._call.add_special_tokens
        return tokenizer.encode(arguments.prompts, add_special_tokens=special)

    def _template(
        self, prompt: "array[int]", images: tuple[ImageSpec, ...], its: _Settings
    ) -> RequestSpec:
        """What the samples of one prompt share. May shorten `prompt`."""
        params, options = its.params, its.options
        if self._call.stream:
            report_interval = params.stream_interval or self._intake.options.stream_interval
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
            processors=its.processors,
            images=images,
            adapter=options.lora_path,
            return_hidden_states=options.return_hidden_states,
            report_interval=report_interval,
            priority=options.priority,
            cache_namespace=options.cache_namespace,
            metadata=options.metadata,
        )

    def _fit(self, prompt: "array[int]", its: _Settings) -> int:
        """How many tokens may follow `prompt`. A limit that the caller didn't set gives way."""
        if not prompt:
            raise RequestError("The prompt is empty. Give at least one token.")
        intake = self._intake
        limits = intake.limits
        if intake.pairing.role == "prefill" and len(prompt) <= limits.pool_tokens:
            limits = replace(limits, pool_tokens=limits.context_length)  # The output is elsewhere.
        limit, wanted = limits.max_request_tokens, its.params.max_new_tokens
        is_set = wanted is not None and "max_new_tokens" in its.options.sampling_params
        is_firm = is_set and not self._call.fit_max_new_tokens
        promised = (wanted or 0) if is_firm else its.params.min_new_tokens
        if len(prompt) + promised > limit:
            problem = _too_long(len(prompt), promised, limits)
            if not intake.options.allow_auto_truncate:
                raise RequestError(f"{problem} Shorten the prompt or ask for fewer tokens.")
            logger.warning("%s It is cut to fit.", problem)
            del prompt[max(1, limit - (wanted != 0)) :]
        room = limit - len(prompt)
        return room if wanted is None else min(wanted, room)

    def _instance(self, template: RequestSpec, seed: int | None, sample: int) -> RequestSpec:
        seed = self._intake.seeds.getrandbits(63) if seed is None else sample_seed(seed, sample)
        sampling = replace(template.sampling, seed=seed)
        return replace(template, id=uuid.uuid4().hex, sampling=sampling)

    def _decoder(
        self, spec: RequestSpec, prompt: "array[int]", its: _Settings, thinking: Thinking
    ) -> Decoder:
        intake, call = self._intake, self._call
        params, text, table = its.params, None, None
        if self._tokenizer and self._detokenizer:
            request = TextRequest(
                prompt_ids=prompt if call.continues_prompt else (),
                stop=params.stop,
                stop_regex=params.stop_regex,
                keep_stop=params.no_stop_trim,
                skip_special_tokens=params.skip_special_tokens,
                spaces_between_special_tokens=params.spaces_between_special_tokens,
            )
            text = OutputText(self._tokenizer, self._detokenizer, request)
        if spec.logprobs:
            # A router joins the two servers' input logprobs, and the decode server lists them all.
            start = -1 if intake.pairing.role == "prefill" else its.options.logprob_start_len
            speller = self._tokenizer if call.return_text_in_logprobs else None
            table = LogprobTable(spec.logprobs, prompt[start:] if start >= 0 else (), speller)
        ignored = intake.eos_token_ids if params.ignore_eos else frozenset()
        hidden = HiddenTable(len(prompt)) if spec.return_hidden_states else None
        parser, count = intake.parsers.reasoning, None
        if self._tokenizer and parser:
            count = ThinkingCount(self._tokenizer, parser, thinking)
        return Decoder(text, table, hidden, ignored, count)


def _check_n(n: int, earlier: int, num_prompts: int) -> None:
    if n != earlier:
        raise RequestError("n must be the same for every prompt of a batch.")
    if n > 1 and n * num_prompts > MAX_EXPANDED_SAMPLES:
        raise RequestError(f"n times the number of prompts can be at most {MAX_EXPANDED_SAMPLES}.")


def _logprob_spec(its: _Settings, prompt_length: int) -> LogprobSpec | None:
    if not its.options.return_logprob:
        return None
    start = its.options.logprob_start_len
    if start > prompt_length:
        raise RequestError(f"logprob_start_len is {start}, past the {prompt_length} prompt tokens.")
    positions = max(prompt_length - 1 - start, 0) if start >= 0 else 0
    each = its.options.top_logprobs_num + len(its.scored_ids)
    if positions * each > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"{each} more logprobs at each of {positions} prompt positions is over the limit of "
            f"{MAX_PROMPT_LOGPROBS} in all. Ask for fewer, or raise logprob_start_len."
        )
    return LogprobSpec(
        prompt_start=start if positions else None,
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
