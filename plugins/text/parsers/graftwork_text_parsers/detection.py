"""Tells a model's formats from the source of its chat template."""

# ruff: noqa: RUF001 (some markers are spelt with full-width bars)

import re
from collections.abc import Mapping

Signs = tuple[str, ...]
"""Patterns that must all occur. In a table, the first row that fits wins."""

TOOL_SIGNS: dict[str, Signs] = {
    "gpt-oss": (r"<\|channel\|>",),
    "kimi_k2": (r"<\|tool_calls_section_begin\|>",),
    "minimax-m2": ("<minimax:tool_call>",),
    "step3": ("<steptml:invoke",),
    "deepseekv3": ("<｜tool▁calls▁begin｜>", "```json"),
    "deepseekv31": ("<｜tool▁calls▁begin｜>",),
    "glm45": ("<tool_call>", "<arg_key>"),
    "qwen3_coder": ("<tool_call>", "<function=", "<parameter="),
    "qwen": ("<tool_call>",),
    "mistral": (r"\[TOOL_CALLS\]",),
    "pythonic": (r"\[func_name1\(|<\|python_start\|>",),
    "llama3": (r"<\|start_header_id\|>", '"parameters"'),
}

REASONING_SIGNS: dict[str, Signs] = {
    "gpt-oss": (r"<\|channel\|>",),
    "kimi": ("◁think▷",),
    "kimi_k2": (r"<\|im_assistant\|>", "</think>"),
    "minimax": (r"\]~b\]", "<think>"),
    "step3": (r"<\|BOT\|>", "<think>"),
    "glm45": (r"\[gMASK\]", "</think>"),
    "deepseek-v3": ("<｜Assistant｜>", "</think>", r"\bthinking is defined"),
    "deepseek-r1": ("<｜Assistant｜>", "</?think>"),
    "qwen3-thinking": (r"assistant\\n<think>\\n'", r"\A(?!(?s:.*)enable_thinking)"),
    "qwen3": ("</?think>",),
}


def detect(table: Mapping[str, Signs], template: str) -> str | None:
    for name, signs in table.items():
        if all(re.search(sign, template) for sign in signs):
            return name
    return None
