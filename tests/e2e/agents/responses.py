"""OpenAI's Responses. `test_agents.py` runs these."""

import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.e2e.agents.common import (
    CALLS,
    FIRST_REPLY,
    FLAT_TOOLS,
    QUESTION,
    THOUGHT,
    streamed_or_not,
)


class Responses:
    @streamed_or_not
    def test_a_tool_loop_in_responses(self, agent, stream, caplog):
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

    def test_responses_events_fit_the_sdks_own_types(self, agent):
        agent.says(FIRST_REPLY)
        lines = agent.post(
            "/v1/responses", input="Hi", tools=FLAT_TOOLS, stream=True
        ).text.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
        TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert lines[::3] == [f"event: {event['type']}" for event in events]

    def test_responses_are_not_stored(self, agent):
        with pytest.raises(openai.BadRequestError, match="previous_response_id needs stored state"):
            agent.openai.responses.create(model="m", input="Hi", previous_response_id="resp_1")
        with pytest.raises(openai.NotFoundError, match="stores no responses"):
            agent.openai.responses.retrieve("resp_1")
