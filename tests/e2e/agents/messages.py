"""Anthropic's Messages. `test_agents.py` runs these."""

import anthropic
import jsonschema
import pytest

from tests.e2e.agents.common import (
    ANTHROPIC_TOOLS,
    CALLS,
    FIRST_REPLY,
    QUESTION,
    SCHEMA,
    streamed_or_not,
)


class Messages:
    @streamed_or_not
    def test_a_tool_loop_in_messages(self, agent, claude, stream):
        def ask(messages, turn):
            system = [
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn};"},
                {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
            ]
            fields = {
                "model": "m",
                "messages": messages,
                "system": system,
                "tools": ANTHROPIC_TOOLS,
            }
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
        assert ([(call.name, call.input) for call in calls], first.stop_reason) == (
            CALLS,
            "tool_use",
        )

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

    def test_messages_take_a_prefill_a_stop_and_a_forced_tool(self, agent, claude):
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
    def test_messages_take_a_max_tokens_that_the_context_has_no_room_for(
        self, agent, claude, stream
    ):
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

    def test_messages_fail_in_anthropics_words(self, agent, claude):
        fields = {"model": "m", "max_tokens": 5}
        with pytest.raises(anthropic.AuthenticationError):
            claude.with_options(api_key="wrong").messages.create(messages=[QUESTION], **fields)
        document = {"role": "user", "content": [{"type": "document", "source": {}}]}
        with pytest.raises(
            anthropic.BadRequestError, match=r"content\[0\] is of type 'document'"
        ) as error:
            claude.messages.create(messages=[document], **fields)
        assert error.value.body["error"]["type"] == "invalid_request_error"

    def test_an_aborted_stream_does_not_pass_for_complete(self, agent, claude):
        agent.says("a" * 1900, slowly=True)
        events = claude.messages.create(
            model="m", messages=[QUESTION], max_tokens=1900, stream=True
        )
        next(events)
        agent.engine.abort_request(abort_all=True)
        with pytest.raises(anthropic.APIStatusError, match="aborted"):
            list(events)
