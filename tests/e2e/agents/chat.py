"""OpenAI's Chat Completions. `test_agents.py` runs these."""

import json
from itertools import product

import jsonschema
import pytest

from tests.e2e.agents.common import (
    CALLS,
    CHAT,
    FIRST_REPLY,
    QUESTION,
    SCHEMA,
    THOUGHT,
    TOOLS,
    WEATHER,
    WRITTEN,
    calls_in,
    chat,
    streamed_or_not,
)
from tests.support.agents import serve_agent
from tests.support.tool_formats import FORMS


class Chat:
    @streamed_or_not
    def test_a_tool_loop_in_chat(self, agent, stream):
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
        self, agent, variables, said, thought
    ):
        agent.says(said)
        formatted = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}
        message = (
            chat(agent, response_format=formatted, chat_template_kwargs=variables)
            .choices[0]
            .message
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
    def test_each_kind_of_grammar_holds_on_both_routes(self, agent, fields, accepted):
        agent.says("?}")
        assert chat(agent, **fields).choices[0].message.content in accepted
        assert (
            agent.call("/v1/completions", prompt="Hi", **fields)["choices"][0]["text"] in accepted
        )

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
    def test_the_rules_for_calls_overrule_the_model(self, agent, fields, said):
        agent.says(said)
        ((name, arguments),) = calls_in(chat(agent, **{"tools": TOOLS} | fields).choices[0].message)
        assert name == "weather"
        jsonschema.validate(arguments, SCHEMA)

    def test_a_grammar_leaves_room_for_parallel_calls_and_for_none(self, agent):
        agent.says(WRITTEN)
        assert (
            calls_in(chat(agent, tools=TOOLS, tool_choice="required").choices[0].message) == CALLS
        )
        assert calls_in(chat(agent, tools=TOOLS, tool_choice="none").choices[0].message) == []
        agent.says("No need.")
        strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
        assert chat(agent, tools=strict).choices[0].message.content == "No need."

    @streamed_or_not
    @pytest.mark.parametrize("thought", ["", THOUGHT])
    def test_with_tools_and_a_format_the_model_calls_or_answers_in_it(self, agent, stream, thought):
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

    def test_a_call_and_an_answer_may_begin_alike_and_hold_each_other(self, model):
        call = '{"name": "now", "parameters": {}}'
        replies = {call: CALLS[1:], f'{{"name": "nowhere",  "next": {call}}}': []}
        with serve_agent(model, tool_call_parser="llama3", grammar_backend="llguidance") as agent:
            for (said, calls), stream in product(replies.items(), (False, True)):
                agent.says(said)
                reply = chat(agent, stream, tools=TOOLS, response_format={"type": "json_object"})
                message = reply.choices[0].message
                assert (calls_in(message), message.content or "") == (calls, "" if calls else said)

    def test_thinking_can_come_in_one_piece_or_stay_in_the_text(self, agent):
        def thoughts(**fields):
            events = agent.call(CHAT, messages=[QUESTION], stream=True, **fields)
            deltas = [event["choices"][0]["delta"] for event in events]
            return [delta["reasoning_content"] for delta in deltas if "reasoning_content" in delta]

        agent.says(THOUGHT + "Rain.")
        assert "".join(thoughts()) == "Look it up."
        assert thoughts(stream_reasoning=False) == ["Look it up."]
        assert chat(agent, separate_reasoning=False).choices[0].message.content == THOUGHT + "Rain."

    @streamed_or_not
    def test_special_tokens_that_are_no_markers_stay_hidden(self, agent, stream):
        agent.says("<think>a<|turn|>b</think>c<|turn|>d")
        answer = chat(agent, stream, n=2, stop=["c<|turn|>x"])
        messages = [choice.message for choice in answer.choices]
        assert [(m.reasoning_content, m.content) for m in messages] == [("ab", "cd")] * 2
        assert answer.usage.reasoning_tokens == 10

    def test_calls_within_thinking_that_stays_in_the_text_are_no_calls(self, agent):
        musing = f"<think>Perhaps {FORMS['qwen'](CALLS[1:])}?</think>Well."
        agent.says(musing + FORMS["qwen"](CALLS[:1]))
        for stream in (False, True):
            message = chat(agent, stream, tools=TOOLS, separate_reasoning=False).choices[0].message
            assert (message.content, calls_in(message)) == (musing, CALLS[:1])

    def test_harmonys_channels_pass_through_both_parsers(self, model):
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
