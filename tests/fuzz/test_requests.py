"""No body gets a 500, or harms the server."""

import pytest

from graftwork_routes_anthropic.routes import AnthropicRoutes
from graftwork_routes_responses.routes import ResponsesRoutes
from graftwork_server.openai.routes import OpenAIRoutes
from graftwork_server.routes.native import NativeRoutes
from tests.fuzz.mutations import spoil_json, trying
from tests.support.agents import write_agent_model
from tests.support.servers import serve_here, strict_json

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": False}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 2, "stream": False}
MORE = {"n": 1, "stop": ["x"], "logit_bias": {"1": 2}, "stop_token_ids": [1], "min_p": 0.1}
CLIENTS = SAMPLING | MORE | {"max_tokens": 2, "seed": 1, "rid": "r", "cache_salt": "s"}
BODIES = {
    "/generate": {
        "text": ["a", "b"],
        "sampling_params": [MORE | {"max_new_tokens": 2, "stop_regex": "y+", "min_new_tokens": 1}]
        * 2,
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 1,
        "token_ids_logprob": [1],
        "return_text_in_logprobs": True,
        "rid": ["p", "q"],
        "extra_key": "k",
        "stream": False,
    },
    "/v1/completions": CLIENTS | {"model": "m", "prompt": [[1, 2]], "echo": True, "logprobs": 1},
    "/v1/chat/completions": CLIENTS
    | {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "b"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "logprobs": True,
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"force_thinking": True},
        "continue_final_message": False,
        "response_format": {"type": "text", "json_schema": {"name": "s", "schema": SCHEMA}},
    },
    "/v1/responses": SAMPLING
    | {
        "instructions": "i",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "t"}],
            },
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "b"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
        "max_output_tokens": 2,
    },
    "/v1/messages": SAMPLING
    | {
        "model": "m",
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {"role": "user", "content": "a"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": "b"}],
            },
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "stop_sequences": ["x"],
        "max_tokens": 2,
    },
    "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [1], "apply_softmax": True},
    "/tokenize": {"prompt": ["a"], "add_special_tokens": True},
    "/detokenize": {"tokens": [[1, 2]], "skip_special_tokens": True},
    "/parse_function_call": {
        "text": '<tool_call>{"name": "f"}</tool_call>',
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_call_parser": "qwen",
    },
    "/separate_reasoning": {"text": "<think>a</think>b", "reasoning_parser": "qwen3"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_agent_model(tmp_path_factory.mktemp("agent"))
    routes = OpenAIRoutes, NativeRoutes, ResponsesRoutes, AnthropicRoutes
    options = {"tool_call_parser": "auto", "reasoning_parser": "auto", "context_length": 200}
    with serve_here(model, routes=routes, max_total_tokens=4096, **options) as server:
        yield server


@pytest.mark.parametrize("path", BODIES)
def test_bodies(rng, server, path):
    for _ in range(25):
        sound = BODIES[path] | {"stream": rng.random() < 0.3}
        with trying(body := spoil_json(rng, sound)):
            response = server.http.post(path, content=body)
            assert response.status_code in (200, 400), response.text
            if "event-stream" in response.headers["content-type"]:
                assert '"error":{' not in response.text
            else:
                strict_json(response.text)
    assert server.call(path, **BODIES[path])
    state = server.wait_for_requests(running=0)
    assert state["num_free_pages"] + state["num_cached_pages"] == state["num_pages"]
