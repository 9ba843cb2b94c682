"""Images over HTTP, through OpenAI's and Anthropic's own clients."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import anthropic
import openai
import pytest

from graftwork.api import Chat, Middleware, Provider, RequestError, hookimpl, option
from graftwork_models_vision.reading import ImageReader
from graftwork_routes_anthropic.routes import AnthropicRoutes
from graftwork_routes_responses.routes import ResponsesRoutes
from graftwork_server.openai.routes import OpenAIRoutes
from graftwork_server.routes.native import NativeRoutes
from tests.support.engines import small_engine
from tests.support.servers import serve_here
from tests.support.vision import TEMPLATE, data_url, picture

CAT, DOG = picture(0), picture(1)
GREEDY = {"model": "default", "temperature": 0}
NEW_TOKENS = 8
ROUTES = OpenAIRoutes, NativeRoutes, ResponsesRoutes, AnthropicRoutes


class Doorman(Middleware):
    def process(self, request):
        if "x-unwelcome" in request.headers:
            raise RequestError("Not you.")
        return request


class DoormanPlugin:
    @hookimpl
    def graftwork_middleware(self):
        yield Provider("doorman", Doorman, options=DoorOptions, selected_by="guard_the_door")


@dataclass(frozen=True)
class DoorOptions:
    guard_the_door: bool = option(True, "Refuse the unwelcome.")


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    return tmp_path_factory.mktemp("gallery")


@pytest.fixture(scope="module")
def server(vision_model, gallery):
    options = {"max_total_tokens": 2048, "allowed_local_media_paths": [str(gallery)]}
    options["plugins"] = [DoormanPlugin()]
    with serve_here(vision_model("idefics3"), routes=ROUTES, **options) as server:
        yield server


@pytest.fixture
def expected(server, vision_reference):
    """The prompt's length and the answer to a rendered chat, as checked against transformers."""
    reference = vision_reference("idefics3")

    def answer(*turns, images):
        text = "".join(f"<|turn|>{turn}</s>" for turn in turns) + "<|turn|>assistant\n"
        parameters = {"temperature": 0, "max_new_tokens": NEW_TOKENS}
        urls = [data_url(image) for image in images]
        result = server.call("/generate", text=text, image_data=urls, sampling_params=parameters)
        reference.assert_matches(ids := reference.read(text, images), result)
        return len(ids), result["text"]

    return answer


def text_part(text):
    return {"type": "text", "text": text}


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def chat(server, *parts, **fields):
    messages = [{"role": "system", "content": "Look."}, {"role": "user", "content": list(parts)}]
    create = server.openai.chat.completions.create
    return create(messages=messages, max_tokens=NEW_TOKENS, **GREEDY, **fields)


def test_chat_completions(server, expected):
    assert server.http.get("/model_info").json()["has_image_understanding"] is True
    parts = image_part(data_url(CAT)), text_part("or"), image_part(data_url(DOG))
    length, text = expected("system\nLook.", "user\n[<image>]or[<image>]", images=[CAT, DOG])
    reply = chat(server, *parts)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (length, text)
    chunks = chat(server, *parts, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


def test_prompt_ids_spell_out_the_images(server, vision_reference):
    text = "<|turn|>system\nLook.</s><|turn|>user\n[<image>]</s><|turn|>assistant\n"
    ids = vision_reference("idefics3").read(text, [CAT])
    part, asked = image_part(data_url(CAT)), {"extra_body": {"return_prompt_token_ids": True}}
    assert [c.prompt_token_ids for c in chat(server, part, n=2, **asked).choices] == [ids, ids]
    extras = [chunk.choices[0].model_extra for chunk in chat(server, part, stream=True, **asked)]
    assert [extra["prompt_token_ids"] for extra in extras if "prompt_token_ids" in extra] == [ids]


def test_middleware_refuses_before_an_image_is_read(server, monkeypatch):
    reads = []
    monkeypatch.setattr(ImageReader, "read", lambda *given: reads.append(given))
    url = data_url(CAT)
    openais = [{"role": "user", "content": [image_part(url)]}]
    block = {"type": "image", "source": {"type": "url", "url": url}}
    anthropics = [{"role": "user", "content": [block]}]
    item = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
    bodies = {
        "/generate": {"text": "<image>", "image_data": url},
        "/v1/chat/completions": {"messages": openais, "return_token_ids": True},
        "/v1/tokenize": {"messages": openais},
        "/v1/responses": {"input": [item]},
        "/v1/messages": {"messages": anthropics, "max_tokens": 1},
        "/v1/messages/count_tokens": {"messages": anthropics},
    }
    for path, body in bodies.items():
        response = server.http.post(path, json=body, headers={"x-unwelcome": "yes"})
        assert (response.status_code, "Not you." in response.text, reads) == (400, True, []), path


def test_anthropics_limit_gives_way_to_the_images_tokens(server):
    block = {"type": "image", "source": {"type": "url", "url": data_url(CAT)}}
    messages = [{"role": "user", "content": [block, text_part("." * 410)]}]
    usage = server.call("/v1/messages", messages=messages, max_tokens=40, temperature=0)["usage"]
    assert 0 < usage["output_tokens"] <= 511 - usage["input_tokens"] < 40


def test_responses(server, expected):
    cat, dog = ({"type": "input_image", "image_url": data_url(image)} for image in (CAT, DOG))
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Like"}, cat]},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [dog]},
    ]
    reply = server.openai.responses.create(input=items, max_output_tokens=NEW_TOKENS, **GREEDY)
    wanted = expected("user\nLike[<image>]", "assistant\n", "tool\n[<image>]", images=[CAT, DOG])
    assert (reply.usage.input_tokens, reply.output_text) == wanted


def test_anthropic_messages(server, expected):
    def block(image):
        data = data_url(image).partition(",")[2]
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        }

    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(DOG)], "is_error": True}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    messages = [
        {"role": "user", "content": [text_part("Like"), block(CAT)]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    turns = "user\nLike[<image>]", "assistant\n", "tool\nError: [<image>]"
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as claude:
        count = claude.messages.count_tokens(model="default", messages=messages).input_tokens
        reply = claude.messages.create(
            model="default", messages=messages, max_tokens=NEW_TOKENS, extra_body=GREEDY
        )
    assert (count, reply.content[0].text) == expected(*turns, images=[CAT, DOG])


def test_paths_must_lie_in_an_allowed_directory(server, gallery, tmp_path):
    CAT.save(shown := gallery / "cat.png")
    CAT.save(private := tmp_path / "cat.png")
    (link := gallery / "link.png").symlink_to(private)
    assert (
        chat(server, image_part(str(shown))).choices
        == chat(server, image_part(data_url(CAT))).choices
    )
    refusals = set()
    for name in (
        private,
        private.as_uri(),
        link,
        f"{gallery}/../{tmp_path.name}/cat.png",
        "no.png",
    ):
        response = server.post("/generate", text="<image>", image_data=str(name))
        assert response.status_code == 400
        refusals.add(response.text)
        with pytest.raises(openai.BadRequestError, match="allowed_local_media_paths"):
            chat(server, image_part(str(name)))
    assert len(refusals) == 1


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([text_part("What is <image>?")], "remove it from any text"),
        ([text_part("<image>"), image_part(data_url(CAT))], "2 time.s., but 1 image"),
        ([{"type": "image"}], r"messages\[1\].content\[0\].*image_url"),
        ([image_part(data_url(CAT)[:202])], "Image 1 is damaged"),
        ([image_part(data_url(CAT)), {"type": "input_audio"}], "input_audio"),
    ],
)
def test_refusals(server, parts, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(server, *parts, stream=True)


def test_a_template_that_only_the_processor_has_is_used(vision_model, tmp_path):
    path = shutil.copytree(vision_model("qwen2_5_vl"), tmp_path / "older")
    Path(path, "chat_template.jinja").write_text("{{ messages[0].content }}")
    Path(path, "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    asked = Chat(messages=[{"role": "user", "content": [{"type": "image"}]}], has_images=True)
    with small_engine(path, grammar_backend="none") as engine:
        ids = engine.tokenizer.encode_chat(asked)
        assert "[<image>]" in engine.tokenizer.decode(ids, skip_special_tokens=False)
