"""Tools, thinking and structured answers, through OpenAI's and Anthropic's own clients.

Each dialect's own tests are in `agents/`. They are collected here, since a file's tests run in one
process and can share a server.
"""

from functools import partial

import anthropic
import jsonschema
import openai
import pytest

from graftwork.api.parsers import CallRules, Tool
from graftwork.testing.parsers import calls_of, parse
from graftwork_text_parsers.formats import TOOL_FORMATS
from tests.e2e.agents.chat import Chat
from tests.e2e.agents.common import (
    ANTHROPIC_TOOLS,
    CALLS,
    CHAT,
    FLAT_TOOLS,
    QUESTION,
    SCHEMA,
    THOUGHT,
    TOOLS,
    WRITTEN,
    Trip,
    chat,
)
from tests.e2e.agents.messages import Messages
from tests.e2e.agents.responses import Responses
from tests.support.agents import KEY, serve_agent, write_agent_model
from tests.support.servers import Server
from tests.support.tool_formats import FORMS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(
    scope="module", params=["llguidance", pytest.param("xgrammar", marks=pytest.mark.full)]
)
def shared_agent(request, model):
    parsers = {"tool_call_parser": "auto", "reasoning_parser": "auto"}
    with serve_agent(model, grammar_backend=request.param, **parsers) as agent:
        yield agent


@pytest.fixture
def agent(shared_agent):
    shared_agent.says("")
    shared_agent.wait_for_requests(running=0)
    assert shared_agent.engine.flush_cache().success
    return shared_agent


@pytest.fixture
def claude(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key=KEY, max_retries=0) as client:
        yield client


class TestChat(Chat):
    pass


class TestResponses(Responses):
    pass


class TestMessages(Messages):
    pass


def test_every_client_parses_into_a_pydantic_model(agent, claude):
    agent.says(THOUGHT + "I refuse to write JSON.")
    common = {"model": "m", "messages": [QUESTION], "max_tokens": 300}
    message = agent.openai.chat.completions.parse(**common, response_format=Trip).choices[0].message
    assert (type(message.parsed), message.reasoning_content) == (Trip, "Look it up.")
    response = agent.openai.responses.parse(model="m", input="Where?", text_format=Trip)
    assert isinstance(response.output_parsed, Trip)
    assert isinstance(claude.messages.parse(**common, output_format=Trip).parsed_output, Trip)


def test_an_agent_calls_and_then_answers_in_a_pydantic_model(agent, claude):
    strict = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
    trip = Trip(city="Oslo", is_far=True)
    responses = partial(agent.openai.responses.parse, input="?", tools=strict, text_format=Trip)
    fields = {"messages": [QUESTION], "max_tokens": 300, "tools": ANTHROPIC_TOOLS}
    messages = partial(claude.messages.parse, **fields, output_format=Trip)
    agent.says(FORMS["qwen"](CALLS[:1]))
    assert responses(model="m").output[0].parsed_arguments == CALLS[0][1]
    assert messages(model="m").content[0].input == CALLS[0][1]
    agent.says(trip.model_dump_json())
    assert responses(model="m").output_parsed == messages(model="m").parsed_output == trip


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_each_format_reads_the_call_that_its_grammar_forces(agent, name):
    parser, tools = agent.engine.parsers.tool_named(name), [Tool(name="weather", parameters=SCHEMA)]
    constraint = parser.constrain(CallRules(tools=tools, required=True, parallel=False))
    params = {"max_new_tokens": 400, "skip_special_tokens": False, "sampling_seed": 0}
    text = agent.engine.generate("<think></think>", params | constraint)["text"]
    ((_, arguments),) = calls_of(parse(parser.open(tools), [text]))
    jsonschema.validate(arguments, SCHEMA)


def test_a_budget_ends_the_thinking(agent, claude):
    agent.says("<think>" + "abcdefghij" * 3)
    message = chat(agent, thinking_budget=5).choices[0].message
    assert message.reasoning_content == "abcde"
    assert message.content
    thinking = {"type": "enabled", "budget_tokens": 5}
    reply = claude.messages.create(model="m", messages=[QUESTION], max_tokens=50, thinking=thinking)
    assert reply.content[0].thinking == "abcde"


def test_a_call_that_is_cut_off_says_so(agent, claude):
    limit = agent.says(WRITTEN[: WRITTEN.index("days")])
    choice = agent.call(CHAT, messages=[QUESTION], tools=TOOLS, max_tokens=limit)["choices"][0]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", None)
    response = agent.call("/v1/responses", input="Hi", tools=FLAT_TOOLS, max_output_tokens=limit)
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    fields = {"model": "m", "messages": [QUESTION], "tools": ANTHROPIC_TOOLS, "max_tokens": limit}
    assert claude.messages.create(**fields).stop_reason == "max_tokens"


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"tools": TOOLS + TOOLS}, "2 functions named 'weather'"),
        (CHAT, {"tools": [{"function": {"name": 'a"b'}}]}, "letters, digits"),
        (CHAT, {"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "gone"}}}, "'gone'"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "combined with regex"),
        (CHAT, {"regex": "a", "tools": TOOLS, "tool_choice": "required"}, "regex"),
        (CHAT, {"messages": [QUESTION | {"tool_calls": 1}]}, "tool_calls"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "input[0]"),
        ("/v1/responses", {"input": [QUESTION | {"content": [{"type": "input_image"}]}]}, "image"),
        ("/v1/responses", {"input": "Hi", "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "text"),
        ("/parse_function_call", {"text": "", "tool_call_parser": "gone"}, "qwen"),
        ("/separate_reasoning", {"text": "a" * 2**20}, "text"),
    ],
)
def test_bad_requests_are_refused_by_name(agent, path, fields, named):
    response = agent.post(path, **{"messages": [QUESTION]} | fields)
    assert response.status_code == 400
    assert named in response.text


def test_text_can_be_parsed_afterwards(agent):
    text = "Wait. " + FORMS["mistral"](CALLS[::-1])
    assert agent.call(
        "/parse_function_call", text=text, tools=TOOLS, tool_call_parser="mistral"
    ) == {
        "normal_text": "Wait.",
        "calls": [
            {"tool_index": 1, "name": "now", "parameters": "{}"},
            {"tool_index": 0, "name": "weather", "parameters": '{"city": "東京", "days": 12}'},
        ],
    }
    separated = {"reasoning_text": "Look it up.", "text": "Rain."}
    assert agent.call("/separate_reasoning", text=THOUGHT + "Rain.") == separated
    fields = {"text": "Look it up.</think>Rain.", "reasoning_parser": "deepseek-r1"}
    assert agent.call("/separate_reasoning", **fields) == separated


def test_a_default_server_speaks_both_dialects(server):
    assert server.call("/v1/responses", input="Hi", max_output_tokens=2)["object"] == "response"
    assert server.call("/v1/messages", messages=[QUESTION], max_tokens=2)["type"] == "message"


@pytest.mark.full
def test_a_real_model_through_the_real_command(tmp_path, smollm):
    flags = "--tool-call-parser qwen --reasoning-parser qwen3 --max-total-tokens 2048"
    with Server(tmp_path, smollm, *flags.split()) as server:
        client = server.ready().openai.chat.completions
        question = {"role": "user", "content": "Which city is in Norway? Answer in JSON."}
        fields = {"model": "m", "messages": [question], "max_tokens": 100, "temperature": 0}
        assert isinstance(
            client.parse(**fields, response_format=Trip).choices[0].message.parsed, Trip
        )
        tools = {"tools": [openai.pydantic_function_tool(Trip)], "tool_choice": "required"}
        choice = client.parse(**fields, **tools, parallel_tool_calls=False).choices[0]
        assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Trip)


def test_without_parsers_calls_are_text_and_cannot_be_forced(model):
    with serve_agent(model) as agent:
        agent.says(WRITTEN)
        assert '"name": "weather"' in chat(agent, tools=TOOLS).choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
            chat(agent, tools=TOOLS, tool_choice="required")
        thinking = {"type": "enabled", "budget_tokens": 1024}
        assert agent.call("/v1/messages", messages=[QUESTION], thinking=thinking)["content"]
