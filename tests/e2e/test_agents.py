"""Tools, thinking and structured answers, through OpenAI's and Anthropic's own clients."""

import json
from functools import partial
from itertools import product
from typing import Literal

import anthropic
import jsonschema
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from graftwork.api.parsers import CallRules, Tool
from graftwork.testing.parsers import calls_of, parse
from graftwork_text_parsers.formats import TOOL_FORMATS
from tests.support.agents import KEY, serve_agent, write_agent_model
from tests.support.servers import Server
from tests.support.tool_formats import FORMS

CHAT = "/v1/chat/completions"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "東京"]}, "days": {"enum": [1, 12]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": f} for f in (WEATHER, {"name": "now"})]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": SCHEMA}, {"name": "now"}]
CALLS = [("weather", {"city": "東京", "days": 12}), ("now", {})]
WRITTEN = "".join(FORMS["qwen"]([call]) for call in CALLS)
THOUGHT = "<think>Look it up.</think>"
FIRST_REPLY = THOUGHT + "One moment." + WRITTEN
QUESTION = {"role": "user", "content": "Weather?"}

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


class Trip(BaseModel):
    city: Literal["Oslo", "東京"]
    is_far: bool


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


def chat(agent, stream=False, messages=(QUESTION,), **fields):
    known = {"model": "m", "messages": list(messages), "max_tokens": 300, "extra_body": fields}
    if not stream:
        return agent.openai.chat.completions.create(**known)
    with agent.openai.chat.completions.stream(**known, stream_options={"include_usage": True}) as s:
        return s.get_final_completion()


def calls_in(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]


@streamed_or_not
def test_a_tool_loop_in_chat(agent, stream):
    agent.says(FIRST_REPLY)
    first = chat(agent, stream, tools=TOOLS)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == ("Look it up.", "One moment.")
    assert (calls_in(message), first.choices[0].finish_reason) == (CALLS, "tool_calls")
    assert first.usage.completion_tokens_details.reasoning_tokens == agent.says(THOUGHT)

    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "Rain"} for c in message.tool_calls
    ]
    agent.says("It rains.")
    second = chat(agent, stream, [QUESTION, message.model_dump(), *results], tools=TOOLS)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (
        "It rains.",
        "stop",
    )
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens
    assert second.usage.reasoning_tokens == 0


@streamed_or_not
def test_a_tool_loop_in_responses(agent, stream, caplog):
    caplog.set_level("WARNING", "graftwork.server")

    def respond(items):
        tools = [*FLAT_TOOLS, {"type": "web_search"}]
        fields = {"model": "m", "input": items, "instructions": "Be brief.", "tools": tools}
        if not stream:
            return agent.openai.responses.create(**fields)
        with agent.openai.responses.stream(**fields) as events:
            return events.get_final_response()

    agent.says(FIRST_REPLY)
    first = respond([QUESTION])
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Look it up.", "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert first.usage.output_tokens_details.reasoning_tokens == agent.says(THOUGHT)
    assert "'web_search' is skipped" in caplog.text

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Rain"} for c in calls
    ]
    agent.says("It rains.")
    second = respond([QUESTION, *first.output, *results])
    assert (second.output_text, second.status) == ("It rains.", "completed")
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens
    assert agent.last_prompt.count("assistant:") == 2


@streamed_or_not
def test_a_tool_loop_in_messages(agent, claude, stream):
    def ask(messages, turn):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn};"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]
        fields = {"model": "m", "messages": messages, "system": system, "tools": ANTHROPIC_TOOLS}
        count = claude.messages.count_tokens(**fields).input_tokens
        fields |= {"max_tokens": 300, "extra_body": {"context_management": {"edits": []}}}
        if stream:
            with claude.messages.stream(**fields) as events:
                reply = events.get_final_message()
        else:
            reply = claude.messages.create(**fields)
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == count
        return reply

    agent.says(FIRST_REPLY)
    first = ask([QUESTION], 1)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text) == ("Look it up.", "One moment.")
    assert ([(call.name, call.input) for call in calls], first.stop_reason) == (CALLS, "tool_use")

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Rain"} for c in calls]
    history = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
        {"role": "system", "content": "Answer now."},
    ]
    agent.says("It rains.")
    second = ask(history, 2)
    assert (second.content[0].text, second.stop_reason) == ("It rains.", "end_turn")
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens
    assert "Answer now." in agent.last_prompt
    assert "billing" not in agent.last_prompt


def test_every_client_parses_into_a_pydantic_model(agent, claude):
    agent.says(THOUGHT + "I refuse to write JSON.")
    common = {"model": "m", "messages": [QUESTION], "max_tokens": 300}
    message = agent.openai.chat.completions.parse(**common, response_format=Trip).choices[0].message
    assert (type(message.parsed), message.reasoning_content) == (Trip, "Look it up.")
    response = agent.openai.responses.parse(model="m", input="Where?", text_format=Trip)
    assert isinstance(response.output_parsed, Trip)
    assert isinstance(claude.messages.parse(**common, output_format=Trip).parsed_output, Trip)


@pytest.mark.parametrize(
    ("variables", "said", "thought"),
    [
        ({"force_thinking": True}, "Hmm {.</think>No.", "Hmm {."),
        ({"skip_thinking": True}, "<think>No.", None),
        ({}, "<think>Hmm {.</think>No.", "Hmm {."),
        ({}, "No.", None),
    ],
)
def test_the_answer_obeys_its_schema_with_thinking_on_off_and_unset(
    agent, variables, said, thought
):
    agent.says(said)
    formatted = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}
    message = (
        chat(agent, response_format=formatted, chat_template_kwargs=variables).choices[0].message
    )
    jsonschema.validate(json.loads(message.content), SCHEMA)
    assert getattr(message, "reasoning_content", None) == thought


@pytest.mark.parametrize(
    ("fields", "accepted"),
    [
        ({"regex": "(yes|no)"}, {"yes", "no"}),
        ({"ebnf": 'root ::= "yes" | "no"'}, {"yes", "no"}),
        ({"json_schema": '{"const": 7}'}, {"7"}),
        ({"response_format": {"type": "json_object"}}, {"{}"}),
    ],
)
def test_each_kind_of_grammar_holds_on_both_routes(agent, fields, accepted):
    agent.says("?}")
    assert chat(agent, **fields).choices[0].message.content in accepted
    assert agent.call("/v1/completions", prompt="Hi", **fields)["choices"][0]["text"] in accepted


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"tool_choice": "required", "tools": TOOLS[:1]}, THOUGHT + "No."),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, "No."),
        ({"parallel_tool_calls": False}, WRITTEN),
        (
            {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]},
            "Well. " + FORMS["qwen"]([("gone", {})]),
        ),
    ],
    ids=["required", "named", "single", "strict"],
)
def test_the_rules_for_calls_overrule_the_model(agent, fields, said):
    agent.says(said)
    ((name, arguments),) = calls_in(chat(agent, **{"tools": TOOLS} | fields).choices[0].message)
    assert name == "weather"
    jsonschema.validate(arguments, SCHEMA)


def test_a_grammar_leaves_room_for_parallel_calls_and_for_none(agent):
    agent.says(WRITTEN)
    assert calls_in(chat(agent, tools=TOOLS, tool_choice="required").choices[0].message) == CALLS
    assert calls_in(chat(agent, tools=TOOLS, tool_choice="none").choices[0].message) == []
    agent.says("No need.")
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    assert chat(agent, tools=strict).choices[0].message.content == "No need."


@streamed_or_not
@pytest.mark.parametrize("thought", ["", THOUGHT])
def test_with_tools_and_a_format_the_model_calls_or_answers_in_it(agent, stream, thought):
    formatted = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}

    def reply(said, **fields):
        agent.says(thought + said)
        return chat(agent, stream, tools=TOOLS, response_format=formatted, **fields).choices[0]

    called = reply(WRITTEN)
    assert (calls_in(called.message), called.finish_reason) == (CALLS, "tool_calls")
    assert calls_in(reply(WRITTEN, parallel_tool_calls=False).message) == CALLS[:1]
    answer = '{"city": "Oslo", "days": 1}'
    answered = reply(answer + WRITTEN)
    assert (answered.message.content, answered.finish_reason) == (answer, "stop")
    jsonschema.validate(json.loads(reply("{No.").message.content), SCHEMA)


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


def test_a_call_and_an_answer_may_begin_alike_and_hold_each_other(model):
    call = '{"name": "now", "parameters": {}}'
    replies = {call: CALLS[1:], f'{{"name": "nowhere",  "next": {call}}}': []}
    with serve_agent(model, tool_call_parser="llama3", grammar_backend="llguidance") as agent:
        for (said, calls), stream in product(replies.items(), (False, True)):
            agent.says(said)
            reply = chat(agent, stream, tools=TOOLS, response_format={"type": "json_object"})
            message = reply.choices[0].message
            assert (calls_in(message), message.content or "") == (calls, "" if calls else said)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_each_format_reads_the_call_that_its_grammar_forces(agent, name):
    parser, tools = agent.engine.parsers.tool_named(name), [Tool(name="weather", parameters=SCHEMA)]
    constraint = parser.constrain(CallRules(tools=tools, required=True, parallel=False))
    params = {"max_new_tokens": 400, "skip_special_tokens": False, "sampling_seed": 0}
    text = agent.engine.generate("<think></think>", params | constraint)["text"]
    ((_, arguments),) = calls_of(parse(parser.open(tools), [text]))
    jsonschema.validate(arguments, SCHEMA)


def test_thinking_can_come_in_one_piece_or_stay_in_the_text(agent):
    def thoughts(**fields):
        events = agent.call(CHAT, messages=[QUESTION], stream=True, **fields)
        deltas = [event["choices"][0]["delta"] for event in events]
        return [delta["reasoning_content"] for delta in deltas if "reasoning_content" in delta]

    agent.says(THOUGHT + "Rain.")
    assert "".join(thoughts()) == "Look it up."
    assert thoughts(stream_reasoning=False) == ["Look it up."]
    assert chat(agent, separate_reasoning=False).choices[0].message.content == THOUGHT + "Rain."


def test_a_budget_ends_the_thinking(agent, claude):
    agent.says("<think>" + "abcdefghij" * 3)
    message = chat(agent, thinking_budget=5).choices[0].message
    assert message.reasoning_content == "abcde"
    assert message.content
    thinking = {"type": "enabled", "budget_tokens": 5}
    reply = claude.messages.create(model="m", messages=[QUESTION], max_tokens=50, thinking=thinking)
    assert reply.content[0].thinking == "abcde"


@streamed_or_not
def test_special_tokens_that_are_no_markers_stay_hidden(agent, stream):
    agent.says("<think>a<|turn|>b</think>c<|turn|>d")
    answer = chat(agent, stream, n=2, stop=["c<|turn|>x"])
    messages = [choice.message for choice in answer.choices]
    assert [(m.reasoning_content, m.content) for m in messages] == [("ab", "cd")] * 2
    assert answer.usage.reasoning_tokens == 10


def test_a_call_that_is_cut_off_says_so(agent, claude):
    limit = agent.says(WRITTEN[: WRITTEN.index("days")])
    choice = agent.call(CHAT, messages=[QUESTION], tools=TOOLS, max_tokens=limit)["choices"][0]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", None)
    response = agent.call("/v1/responses", input="Hi", tools=FLAT_TOOLS, max_output_tokens=limit)
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
    fields = {"model": "m", "messages": [QUESTION], "tools": ANTHROPIC_TOOLS, "max_tokens": limit}
    assert claude.messages.create(**fields).stop_reason == "max_tokens"


def test_responses_events_fit_the_sdks_own_types(agent):
    agent.says(FIRST_REPLY)
    lines = agent.post("/v1/responses", input="Hi", tools=FLAT_TOOLS, stream=True).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert lines[::3] == [f"event: {event['type']}" for event in events]


def test_messages_take_a_prefill_a_stop_and_a_forced_tool(agent, claude):
    agent.says("ain today. END")
    messages = [QUESTION, {"role": "assistant", "content": "R"}]
    reply = claude.messages.create(
        model="m", messages=messages, max_tokens=50, stop_sequences=["."]
    )
    assert agent.last_prompt.endswith("assistant:R")
    assert (reply.content[0].text, reply.stop_sequence) == ("ain today", ".")
    fields = {"tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "tool", "name": "weather"}}
    (call,) = claude.messages.create(
        model="m", messages=[QUESTION], max_tokens=300, **fields
    ).content
    jsonschema.validate(call.input, SCHEMA)


@streamed_or_not
def test_messages_take_a_max_tokens_that_the_context_has_no_room_for(agent, claude, stream):
    def ask(length):
        messages = [{"role": "user", "content": "x" * length}]
        fields = {"model": "m", "messages": messages, "max_tokens": 32000, "timeout": 60}
        if not stream:
            return claude.messages.create(**fields)
        with claude.messages.stream(**fields) as events:
            return events.get_final_message()

    agent.says("y" * 40)
    assert ask(5).stop_reason == "end_turn"
    full = ask(2010)
    assert full.stop_reason == "model_context_window_exceeded"
    assert len(agent.prompts[-1]) + full.usage.output_tokens == 2047
    with pytest.raises(anthropic.BadRequestError, match="context length of 2048"):
        ask(2048)


def test_calls_within_thinking_that_stays_in_the_text_are_no_calls(agent):
    musing = f"<think>Perhaps {FORMS['qwen'](CALLS[1:])}?</think>Well."
    agent.says(musing + FORMS["qwen"](CALLS[:1]))
    for stream in (False, True):
        message = chat(agent, stream, tools=TOOLS, separate_reasoning=False).choices[0].message
        assert (message.content, calls_in(message)) == (musing, CALLS[:1])


def test_messages_fail_in_anthropics_words(agent, claude):
    fields = {"model": "m", "max_tokens": 5}
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(messages=[QUESTION], **fields)
    document = {"role": "user", "content": [{"type": "document", "source": {}}]}
    with pytest.raises(
        anthropic.BadRequestError, match=r"content\[0\] is of type 'document'"
    ) as error:
        claude.messages.create(messages=[document], **fields)
    assert error.value.body["error"]["type"] == "invalid_request_error"


def test_an_aborted_stream_does_not_pass_for_complete(agent, claude):
    agent.says("a" * 1900, slowly=True)
    events = claude.messages.create(model="m", messages=[QUESTION], max_tokens=1900, stream=True)
    next(events)
    agent.engine.abort_request(abort_all=True)
    with pytest.raises(anthropic.APIStatusError, match="aborted"):
        list(events)


def test_responses_are_not_stored(agent):
    with pytest.raises(openai.BadRequestError, match="previous_response_id needs stored state"):
        agent.openai.responses.create(model="m", input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        agent.openai.responses.retrieve("resp_1")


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


def test_harmonys_channels_pass_through_both_parsers(model):
    thought = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
    call = FORMS["gpt-oss"](CALLS[:1]).removesuffix("<|call|>")
    parsers = {"tool_call_parser": "gpt-oss", "reasoning_parser": "gpt-oss"}
    with serve_agent(model, grammar_backend="llguidance", **parsers) as agent:
        for said, choice in (
            (thought + call, "auto"),
            (thought + call, "required"),
            (call, "required"),
        ):
            agent.says(said)
            message = chat(agent, tools=TOOLS, tool_choice=choice).choices[0].message
            assert (calls_in(message), message.content) == (CALLS[:1], None)
        agent.says(thought + "<|channel|>final<|message|>{}")
        tools, form = {"tools": TOOLS}, {"response_format": {"type": "json_object"}}
        for fields in (tools, form, tools | form):
            message = chat(agent, True, **fields).choices[0].message
            assert (message.reasoning_content, message.content) == ("Hmm.", "{}")
        agent.says(thought + call)
        assert calls_in(chat(agent, **tools, **form).choices[0].message) == CALLS[:1]
