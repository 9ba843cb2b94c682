"""The tools and replies that the tests of every dialect use."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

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


def chat(agent, stream=False, messages=(QUESTION,), **fields):
    known = {"model": "m", "messages": list(messages), "max_tokens": 300, "extra_body": fields}
    if not stream:
        return agent.openai.chat.completions.create(**known)
    with agent.openai.chat.completions.stream(**known, stream_options={"include_usage": True}) as s:
        return s.get_final_completion()


def calls_in(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
