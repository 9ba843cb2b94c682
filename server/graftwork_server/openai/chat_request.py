"""A chat request: its fields, its prompt, and what the engine is asked for."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from graftwork import Engine
from graftwork.api import Chat, RequestError
from graftwork_server.bodies import unsupported
from graftwork_server.errors import FieldError, SchemaError
from graftwork_server.openai.common import OpenAIBody, tokenizer_of
from graftwork_server.openai.images import split_images
from graftwork_server.openai.parsing import ChatUpdate, ParsingPlan, ReplyParser, special_ids_in
from graftwork_server.openai.tools import plan_tool_use
from graftwork_server.service import Service

Count = Annotated[int, Meta(ge=0)]


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    return_prompt_token_ids: bool | None = None
    modalities: list[str] | None = None
    chat_template: Any = None
    functions: Any = None
    function_call: Any = None
    audio: Any = None
    web_search_options: Any = None

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if self.chat_template is not None or "chat_template" in (self.chat_template_kwargs or ()):
            raise unsupported("chat_template", "The operator sets it, with --chat-template.")
        if self.modalities not in (None, ["text"]):
            raise unsupported("modalities", "Only text is generated.")
        for field, successor in (("functions", "tools"), ("function_call", "tool_choice")):
            if getattr(self, field):
                raise unsupported(field, f"Use {successor}.")
        for field in ("audio", "web_search_options"):
            if getattr(self, field) is not None:
                raise unsupported(field)
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true.")

    def chat(self) -> Chat:
        variables: dict[str, Any] = {}
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        if self.reasoning_effort == "none":
            variables |= {"enable_thinking": False, "thinking": False}
        return Chat(
            messages=self.messages,
            tools=None if self.tool_choice == "none" else self.tools or None,
            continue_final_message=bool(self.continue_final_message),
            template_variables=variables | (self.chat_template_kwargs or {}),
        )

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


@dataclass(frozen=True)
class ChatRequest:
    body: ChatBody
    prompt_ids: list[int]
    constraint: Mapping[str, Any]
    plan: ParsingPlan
    images: Sequence[str]

    async def generate(self, service: Service, *, fit_max_tokens: bool = False) -> Any:
        """Gives what `Engine.async_generate` does."""
        engine, body = service.engine, self.body
        is_models = service.options.sampling_defaults == "model"
        defaults = dict(engine.model_info.sampling_defaults) if is_models else {}
        keywords = body.keywords(body.token_limit, defaults, self.constraint)
        if self.plan.marker_ids:
            keywords["sampling_params"]["skip_special_tokens"] = False
        wants_ids = body.wants_token_ids(service.options) or body.return_prompt_token_ids
        return await engine.async_generate(
            input_ids=self.prompt_ids,
            image_data=self.images,
            **keywords,
            return_logprob=bool(body.logprobs),
            top_logprobs_num=body.top_logprobs,
            continues_prompt=bool(body.continue_final_message),
            fit_max_new_tokens=fit_max_tokens,
            return_prompt_token_ids=bool(wants_ids),
        )


async def prepare(service: Service, body: ChatBody) -> ChatRequest:
    return await asyncio.to_thread(_prepare, service.engine, body)


def _prepare(engine: Engine, body: ChatBody) -> ChatRequest:
    if engine.model_info.is_embedding:  # Otherwise the complaint would be of a missing template.
        raise RequestError("This model is loaded to embed or classify, and can't generate text.")
    tokenizer, parsers = tokenizer_of(engine), engine.parsers
    body.refuse_unsupported()
    body.take_adapter_from_model(engine.model_info.served_model_name)
    parallel = body.parallel_tool_calls is not False
    form = body.constraint()
    tool_use = plan_tool_use(parsers.tool, body.tools, body.tool_choice, parallel, form)
    messages, images = split_images(body.messages)
    if images and not engine.model_info.takes_images:
        architecture = engine.model_info.architecture
        raise FieldError("messages", f"hold an image, but this {architecture} takes only text.")
    chat = replace(body.chat(), messages=messages, has_images=bool(images))
    prompt_ids = tokenizer.encode_chat(chat)
    keeps_all = body.skip_special_tokens is False
    plan = ParsingPlan(
        tokenizer=tokenizer,
        reasoning=parsers.reasoning,
        thinking=parsers.thinking_after(prompt_ids),
        separates=body.separate_reasoning is not False,
        tool_use=tool_use,
        earlier_calls=sum(len(message.get("tool_calls") or ()) for message in body.messages),
        marker_ids=() if keeps_all else special_ids_in(tokenizer, parsers.reasoning, tool_use),
        keeps_stop=bool(body.no_stop_trim),
    )
    return ChatRequest(body, prompt_ids, tool_use.constraint if tool_use else form, plan, images)


class ChatAnswer:
    """The updates of one reply: several if it is streamed, and else one."""

    def __init__(self, request: ChatRequest, output: Any) -> None:
        self._output = output
        self._is_streamed = bool(request.body.stream)
        self._parser = ReplyParser(request.plan)

    async def __aiter__(self) -> AsyncIterator[ChatUpdate]:
        if self._is_streamed:
            async for chunk in self._output:
                yield self._parser.take(chunk)
        else:
            yield await asyncio.to_thread(self._parser.take, self._output)

    async def aclose(self) -> None:
        """Stop the model, if it hasn't finished."""
        if self._is_streamed:
            await self._output.aclose()


async def encode_chat(service: Service, request: Mapping[str, Any]) -> list[int]:
    """The prompt of `request`, which is a body for `/v1/chat/completions`."""
    prepared = await prepare(service, _as_body(request))
    if not prepared.images:
        return prepared.prompt_ids
    return await service.engine.async_expand_images(prepared.prompt_ids, prepared.images)


async def generate_chat(service: Service, request: Mapping[str, Any]) -> Any:
    """Run such a body, with that route's checks and defaults, and leave its text unparsed.

    Gives what `Engine.async_generate` does. If the body has `stream`, the chunks are deltas.
    """
    return await (await prepare(service, _as_body(request))).generate(service)


async def answer_chat(
    service: Service, request: Mapping[str, Any], *, fit_max_tokens: bool = False
) -> ChatAnswer:
    """Run such a body for a single reply, and tell its thinking, text and calls apart.

    With `fit_max_tokens`, a limit that the prompt leaves no room for is lowered, and not refused.
    """
    body = _as_body(request)
    if body.num_samples != 1:
        raise FieldError("n", "must be 1 here.")
    prepared = await prepare(service, body)
    return ChatAnswer(prepared, await prepared.generate(service, fit_max_tokens=fit_max_tokens))


def _as_body(request: Mapping[str, Any]) -> ChatBody:
    try:
        return msgspec.convert(request, ChatBody)
    except msgspec.ValidationError as error:
        raise SchemaError(str(error)) from None
