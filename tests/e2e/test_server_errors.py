"""Invalid requests. Each gets a small, strict answer that names the cause."""

import json
import math

import openai
import pytest

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.servers import strict_json

NATIVE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
VALID = {
    NATIVE: {"text": "Hi", "sampling_params": {"max_new_tokens": 1}},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
}
CONTEXT = 4096
FLOATS = ["temperature", "top_p", "min_p"]
FLOATS += ["frequency_penalty", "presence_penalty", "repetition_penalty"]


def with_sampling(path, **params):
    return VALID[path] | ({"sampling_params": params} if path == NATIVE else params)


def message_of(response, status=400):
    assert response.status_code == status, response.text
    assert len(response.content) < 1000
    body = strict_json(response.text)
    error = body.get("error", body)
    return error if isinstance(error, str) else error["message"]


@pytest.fixture
def refusal(server):
    """The message that a request is refused with. A plain one must still succeed afterwards."""
    yield lambda path, body: message_of(server.post(path, **body))
    assert server.call(NATIVE, **VALID[NATIVE])["meta_info"]["completion_tokens"] == 1


def test_error_bodies_have_sglangs_forms(server):
    invalid = server.post(NATIVE, **with_sampling(NATIVE, top_p=2)).json()
    assert list(invalid) == ["error"]
    assert "top_p" in invalid["error"]["message"]
    assert "$.stream" in server.post(NATIVE, text="Hi", stream="yes").json()["error"]
    for response in (server.http.post(NATIVE, content="{"), server.post(CHAT, messages=3)):
        assert response.json() | {"message": ""} == {
            "object": "error",
            "message": "",
            "type": "BadRequestError",
            "param": None,
            "code": 400,
        }
    assert server.http.get("/nowhere").json()["code"] == 404
    assert server.http.get(CHAT).json()["code"] == 405


def test_the_openai_client_raises_before_a_stream_starts(server):
    with pytest.raises(openai.BadRequestError, match="temperature"):
        server.openai.completions.create(model="m", prompt="Hi", temperature=-1, stream=True)
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.completions.create(model="m", prompt="Hi", suffix="!")
    assert caught.value.param == "suffix"


@pytest.mark.parametrize("path", VALID)
def test_malformed_bodies(server, path):
    deep = b'{"metadata": {"a": ' + b"[" * 90_000 + b"]" * 90_000 + b"}}"
    half_a_character = json.dumps(VALID[path]).replace("Hi", "\\ud83d")
    for content in (b"", b"[]", b"null", b"{}", b'{"text": "\xff"}', half_a_character, deep):
        assert message_of(server.http.post(path, content=content))


@pytest.mark.parametrize("path", VALID)
def test_numbers_that_are_not_finite(server, refusal, path):
    for value in (math.nan, math.inf, -math.inf):
        for params in (*({name: value} for name in FLOATS), {"logit_bias": {"1": value}}):
            assert "NaN" in refusal(path, with_sampling(path, **params))
    overflow = json.dumps(with_sampling(path, temperature=0.125)).replace("0.125", "1e999")
    assert "range" in message_of(server.http.post(path, content=overflow))


@pytest.mark.parametrize("token", [-1, VOCAB_SIZE, 2**70])
def test_ids_out_of_range(refusal, token):
    requests = [
        (NATIVE, {"input_ids": [1, token]}),
        (NATIVE, VALID[NATIVE] | {"return_logprob": True, "token_ids_logprob": [token]}),
        (COMPLETIONS, {"prompt": [[1], [token]], "echo": True}),
        *((path, with_sampling(path, logit_bias={token: 1})) for path in VALID),
        *((path, with_sampling(path, stop_token_ids=[token])) for path in VALID),
    ]
    for path, body in requests:
        assert str(VOCAB_SIZE - 1) in refusal(path, body)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (NATIVE, {"return_logprob": True, "top_logprobs_num": VOCAB_SIZE + 1}),
        (COMPLETIONS, {"logprobs": VOCAB_SIZE + 1}),
        (CHAT, {"logprobs": True, "top_logprobs": VOCAB_SIZE + 1}),
    ],
)
def test_more_top_logprobs_than_tokens(refusal, path, fields):
    assert str(VOCAB_SIZE) in refusal(path, VALID[path] | fields)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (NATIVE, {"text": "", "add_special_tokens": False}),
        (NATIVE, {"input_ids": []}),
        (COMPLETIONS, {"prompt": "", "add_special_tokens": False}),
        (COMPLETIONS, {"prompt": []}),
        (COMPLETIONS, {"prompt": [[1], []]}),
    ],
)
def test_empty_prompts(refusal, path, body):
    assert "empty" in refusal(path, body)


@pytest.mark.parametrize("length", [CONTEXT - 1, CONTEXT, CONTEXT + 1])
@pytest.mark.parametrize("limit", [None, 0, 1])
def test_the_edge_of_the_context(server, length, limit):
    ids = [65] * length
    params = {} if limit is None else {"max_new_tokens": limit}
    native = server.post(NATIVE, input_ids=ids, sampling_params=params)
    completion = server.post(COMPLETIONS, prompt=ids, max_tokens=limit)
    if length + (limit or 0) < CONTEXT:
        assert native.json()["meta_info"]["finish_reason"]["type"] == "length"
        assert completion.json()["choices"][0]["finish_reason"] == "length"
        assert completion.json()["usage"]["prompt_tokens"] == length
    else:
        for message in map(message_of, (native, completion)):
            assert str(length) in message
            assert str(CONTEXT) in message


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (NATIVE, "image_data", "picture.png"),
        (NATIVE, "input_embeds", [[0.5]]),
        (NATIVE, "session_params", {"id": "a"}),
        (NATIVE, "data_parallel_rank", 1),
        *((path, "lora_path", "adapter") for path in VALID),
        *((path, "bootstrap_room", 0) for path in VALID),
        *((path, "custom_logit_processor", "{}") for path in VALID),
        *((path, "return_hidden_states", True) for path in VALID),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "model", "acme/tiny:adapter"),
        (COMPLETIONS, "prompt", ["text", 1]),
        (CHAT, "response_format", {"type": "yaml"}),
        (CHAT, "tool_choice", "required"),
        (CHAT, "tool_choice", {"type": "function", "function": {"name": "f"}}),
        (CHAT, "functions", [{"name": "f"}]),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "top_logprobs", 2),
        (CHAT, "chat_template", "{{ 1 }}"),
        (CHAT, "messages", []),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(refusal, path, field, value):
    assert field in refusal(path, VALID[path] | {field: value})


@pytest.mark.parametrize("path", VALID)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "grammar", "cause"),
    [
        ("regex", "(a", "regex can't be used"),
        ("ebnf", "root ::= missing", "missing"),
        ("json_schema", '{"properties": {"a": "string"}}', "#/properties/a"),
        ("json_schema", '{"$ref": "#/$defs/gone"}', "#/$defs/gone"),
    ],
)
def test_bad_grammars_are_refused(refusal, path, stream, field, grammar, cause):
    assert cause in refusal(path, with_sampling(path, **{field: grammar}) | {"stream": stream})


def test_images_in_chat_are_refused_by_name(refusal):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert "image" in refusal(CHAT, {"messages": [{"role": "user", "content": [part]}]})


@pytest.mark.parametrize(
    "message",
    [
        {},
        {"role": 1, "content": "Hi"},
        {"role": "user", "content": 1},
        {"role": "user", "content": [1]},
    ],
)
def test_malformed_messages(refusal, message):
    assert "message" in refusal(CHAT, VALID[CHAT] | {"messages": [message]})


def test_templates_are_the_operators_and_sandboxed(refusal):
    own = {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    assert "chat_template" in refusal(CHAT, VALID[CHAT] | own)
    assert "unsafe" in refusal(CHAT, VALID[CHAT] | {"chat_template_kwargs": {"peek": True}})


@pytest.mark.parametrize("path", VALID)
def test_bounds_on_samples_and_stops(refusal, path):
    for n in (0, 1025, 10**9):
        assert "n " in refusal(path, with_sampling(path, n=n))
    assert "32" in refusal(path, with_sampling(path, stop=[f"stop {i}" for i in range(33)]))


@pytest.mark.parametrize(
    ("path", "field", "prompt"),
    [(NATIVE, "text", "a"), (NATIVE, "input_ids", [1]), (COMPLETIONS, "prompt", "a")],
)
def test_the_bound_on_prompts(refusal, path, field, prompt):
    assert f"{field} can hold at most 16384" in refusal(path, {field: [prompt] * 16385})


def test_generate_asks_for_its_prompt_by_the_name_that_it_takes(refusal):
    for body in ({"prompt": "Hi"}, {"text": "Hi", "input_ids": [1]}):
        assert "one of text, input_ids" in refusal(NATIVE, body)


def test_the_body_limit_is_exact_and_holds_without_a_length(server):
    at_limit = json.dumps(VALID[CHAT]).encode().ljust(200_000)
    assert server.http.post(CHAT, content=at_limit).status_code == 200
    for content in (at_limit + b" ", iter([at_limit, b" "])):
        assert "200000" in message_of(server.http.post(CHAT, content=content), 413)


def test_errors_do_not_echo_the_input(refusal):
    requests = [
        (CHAT, {"messages": ["secret"] * 5000}),
        (COMPLETIONS, {"prompt": "secret", "stop_token_ids": ["secret"] * 5000}),
        (NATIVE, with_sampling(NATIVE, temperature="secret" * 5000)),
        (NATIVE, {"text": "secret" * 5000}),
    ]
    for path, body in requests:
        assert "secret" not in refusal(path, body)
    assert refusal(NATIVE, with_sampling(NATIVE, **{"name" * 5000: 1}))


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "base URL must end in /v1"),
        ("/v1/v1/messages", "Leave /v1 out"),
        (CHAT, "Use POST"),
    ],
)
def test_a_wrong_address_gets_the_way_out(server, path, advice):
    assert advice in server.http.get(path).json()["message"]


def test_values_that_sglang_would_convert_or_pass_over_are_taken(server):
    loose = {"max_tokens": 3.0, "temperature": "0", "n": "2", "best_of": 2, "functions": []}
    reply = server.call(CHAT, **VALID[CHAT] | loose | {"ignore_eos": True})
    assert reply["usage"]["completion_tokens"] == 6
    for wrong in ({"max_tokens": 2.5}, {"temperature": "nan"}, {"temperature": "warm"}):
        assert next(iter(wrong)) in message_of(server.post(CHAT, **VALID[CHAT] | wrong), 400)
