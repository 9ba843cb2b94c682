"""`/generate`: `Engine.async_generate` over HTTP."""

from typing import Any

from fastapi import APIRouter, Request, Response

from graftwork.api import RequestError
from graftwork_server.bodies import Routed, check_batch_size, read_body
from graftwork_server.errors import SchemaError, shorten
from graftwork_server.responses import EventStream, Json, while_connected
from graftwork_server.routes.common import NativeRoute
from graftwork_server.service import Service

router = APIRouter(route_class=NativeRoute)


class GenerateBody(Routed, kw_only=True):
    """A list holds one value for each prompt. The engine checks what the types here leave open."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None
    stream: bool | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: int | list[int] | None = None
    top_logprobs_num: int | list[int] | None = None
    token_ids_logprob: list[int | list[int] | None] | None = None
    return_text_in_logprobs: bool | None = None
    rid: str | list[str] | None = None
    priority: int | list[int] | None = None
    cache_salt: str | list[str] | None = None
    extra_key: str | list[str] | None = None
    add_special_tokens: bool | None = None
    metadata: dict[str, Any] | list[dict[str, Any]] | None = None
    image_data: Any = None
    audio_data: Any = None
    video_data: Any = None
    lora_path: Any = None
    custom_logit_processor: Any = None
    logit_processors: Any = None
    return_hidden_states: Any = None
    input_embeds: Any = None

    def keywords(self) -> dict[str, Any]:
        """The arguments for the engine, which has the same names for all but the prompt."""
        self.refuse_routing()
        if sum(given is not None for given in (self.text, self.input_ids, self.input_embeds)) != 1:
            raise RequestError("Give exactly one of text, input_ids and input_embeds.")
        check_batch_size("text", self.text)
        check_batch_size("input_ids", self.input_ids)
        names = set(self.__struct_fields__) - set(Routed.__struct_fields__)
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        given["prompt"] = given.pop("text", None)
        return given | self.placement()


@router.api_route("/generate", methods=["POST", "PUT"])
async def generate(request: Request) -> Response:
    engine = Service.of(request).engine
    try:
        body = await read_body(request, GenerateBody)
    except SchemaError as error:
        return Json({"error": shorten(str(error))}, 400)
    result = await while_connected(request.receive, engine.async_generate(**body.keywords()))
    return EventStream(result, result) if body.stream else Json(result)
