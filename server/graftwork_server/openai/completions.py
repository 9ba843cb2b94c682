"""`/v1/completions`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta

from graftwork_server.bodies import check_batch_size, read_body, unsupported
from graftwork_server.errors import FieldError
from graftwork_server.openai.common import OpenAIBody, tokenizer_of
from graftwork_server.openai.logprobs import CompletionLogprobs, Spelling
from graftwork_server.openai.reply import Choice, Reply, ending
from graftwork_server.responses import Result, while_connected
from graftwork_server.service import Service

router = APIRouter()


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: Annotated[int, Meta(ge=0)] | None = 16
    echo: bool | None = None
    logprobs: Annotated[int, Meta(ge=0)] | None = None
    add_special_tokens: bool | None = None
    suffix: str | None = None

    def prompts(self) -> list[Any]:
        """A list of texts, or of id lists."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        check_batch_size("prompt", self.prompt)
        kinds = set(map(type, self.prompt))
        if len(kinds) != 1:
            raise FieldError("prompt", "must hold texts, ids or id lists: one kind, and not empty.")
        return [self.prompt] if kinds == {int} else self.prompt


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, service: Service) -> None:
        super().__init__(body, service.options)
        self._engine = engine = service.engine
        if body.echo:
            tokenizer_of(engine)
        self.has_token_ids |= engine.tokenizer is None  # They are then the only output.
        self._skip_special_tokens = skip = body.skip_special_tokens is not False
        self._echoed_prompts = body.prompts() if body.echo else None
        self._logprobs: dict[int, CompletionLogprobs] | None = None
        if body.logprobs is not None:
            spelling = Spelling(tokenizer_of(engine))
            self._logprobs = defaultdict(
                lambda: CompletionLogprobs(spelling, skip_special_tokens=skip)
            )

    def whole_choice(self, index: int, result: Result) -> Choice:
        return self._choice(index, result, is_first=True)

    def chunk_choices(self, index: int, chunk: Result, is_first: bool) -> Iterable[Choice]:
        return (self._choice(index, chunk, is_first),)

    def _choice(self, index: int, result: Result, is_first: bool) -> Choice:
        echoed = self._echo(index) if is_first else None
        logprobs = None
        if self._logprobs is not None:
            logprobs = self._logprobs[index].take(result["meta_info"], echoed)
        text = (echoed or "") + result.get("text", "")
        choice = {"index": index, "text": text, "logprobs": logprobs, **ending(result)}
        return choice | self.extras(index, result, is_first)

    def _echo(self, index: int) -> str | None:
        if self._echoed_prompts is None:
            return None
        prompt = self._echoed_prompts[index // self._body.num_samples]
        if isinstance(prompt, str):
            return prompt
        tokenizer = tokenizer_of(self._engine)
        return tokenizer.decode(prompt, skip_special_tokens=self._skip_special_tokens)


@router.post("/v1/completions")
async def complete(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    return await while_connected(request.receive, _complete(Service.of(request), body))


async def _complete(service: Service, body: CompletionBody) -> Response:
    engine = service.engine
    body.refuse_unsupported()
    body.take_adapter_from_model(engine.model_info.served_model_name)
    if body.suffix:
        raise unsupported("suffix")
    prompts, reply = body.prompts(), CompletionReply(body, service)
    wants_prompt = reply.has_token_ids and bool(engine.tokenizer or body.return_token_ids)
    given: Any = prompts[0] if len(prompts) == 1 else prompts
    output = await engine.async_generate(
        **{"prompt" if isinstance(prompts[0], str) else "input_ids": given},
        **body.keywords(body.max_tokens, {}, body.constraint()),
        return_logprob=body.logprobs is not None,
        top_logprobs_num=body.logprobs,
        logprob_start_len=0 if body.echo and body.logprobs is not None else None,
        add_special_tokens=body.add_special_tokens is not False,
        return_prompt_token_ids=wants_prompt,
    )
    return await reply.respond(output)
