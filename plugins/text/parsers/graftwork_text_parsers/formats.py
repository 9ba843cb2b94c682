"""What each family of models writes."""

# ruff: noqa: RUF001 (some markers are spelt with full-width bars)

import uuid

from graftwork_text_parsers.arguments import Python, Tags
from graftwork_text_parsers.layouts import ToolFormat
from graftwork_text_parsers.thinking import ReasoningFormat

_OBJECT = '{"name": "$name", "arguments": $arguments}'
_OBJECTS = (
    _OBJECT,
    '{"name": "$name", "parameters": $arguments}',
    '{"name": "$name"}',
    '{"type": "function", "name": "$name", "parameters": $arguments}',
)
_REVERSED = '{"arguments": $arguments, "name": "$name"}'


def _in_section(section: str, call: str, rest: str, gap: str = "") -> dict[str, str]:
    """For formats with one marker round all calls, and another round each."""
    return {section: gap + call + rest, call: rest}


TOOL_FORMATS = {
    "qwen": ToolFormat(
        models="Qwen2.5, Qwen3 and Hermes: JSON in <tool_call>",
        aliases=("qwen25", "hermes"),
        calls={"<tool_call>": f"\n{_OBJECT}\n</tool_call>"},
        variants=[f"<tool_call>{call}</tool_call>" for call in (*_OBJECTS[1:], _REVERSED)],
    ),
    "qwen3_coder": ToolFormat(
        models="Qwen3-Coder: <function=...> with <parameter=...>",
        calls={"<tool_call>": "\n<function=$name>\n$arguments\n</function>\n</tool_call>"},
        variants=["<function=$name>$arguments</function></tool_call>"],
        syntax=Tags("<parameter=", (">",), "</parameter>", padded=True),
    ),
    "llama3": ToolFormat(
        models="Llama 3.1 to 3.3: bare JSON",
        calls={'{"name"': ': "$name", "parameters": $arguments}'},
        variants=[tag + call for tag in ("", "<|python_tag|>") for call in _OBJECTS],
        sequels=[";", ","],
    ),
    "pythonic": ToolFormat(
        models="Llama 3.2 and 4: a list of Python calls",
        calls={"[$name(": "$arguments)]"},
        variants=["<|python_start|>[$name($arguments)]", "<|python_tag|>[$name($arguments)]"],
        sequels=[", $name($arguments)]", ",", "]", "<|python_end|>"],
        syntax=Python(),
    ),
    "mistral": ToolFormat(
        models="Mistral: [TOOL_CALLS] with a JSON list, or with [ARGS]",
        calls={"[TOOL_CALLS]": f"[{_OBJECT}]"},
        calls_by_sign={"[ARGS]": {"[TOOL_CALLS]": "$name[ARGS]$arguments"}},
        variants=[
            "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments",
            '[TOOL_CALLS][{"name": "$name"}]',
        ],
        sequels=[f", {_OBJECT}", ', {"name": "$name"}', ', "id": "$id"}', "]"],
        call_id=lambda name, index: uuid.uuid4().hex[:9],  # Its templates insist on nine.
    ),
    "deepseekv3": ToolFormat(
        models="DeepSeek V3 and R1",
        calls=_in_section(
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁call▁begin｜>",
            "function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        ),
        sequels=["<｜tool▁calls▁end｜>"],
    ),
    "deepseekv31": ToolFormat(
        models="DeepSeek V3.1",
        calls=_in_section(
            "<｜tool▁calls▁begin｜>",
            "<｜tool▁call▁begin｜>",
            "$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        ),
        sequels=["<｜tool▁calls▁end｜>"],
    ),
    "glm45": ToolFormat(
        models="GLM-4.5 and 4.6: <arg_key> and <arg_value>",
        aliases=("glm",),
        calls={"<tool_call>": "$name\n$arguments\n</tool_call>"},
        syntax=Tags("<arg_key>", ("</arg_key>", "<arg_value>"), "</arg_value>"),
    ),
    "gpt-oss": ToolFormat(
        models="gpt-oss: Harmony's channels",
        calls={
            "<|channel|>commentary to=": ("functions.$name <|constrain|>json<|message|>$arguments"),
            " to=functions.": "$name<|channel|>commentary json<|message|>$arguments",
        },
        variants=[
            "<|channel|>$id to=functions.$name <|constrain|>json<|message|>$arguments",
            "<|channel|>$id to=functions.$name $id<|message|>$arguments",
            "to=functions.$name<|channel|>$id <|constrain|>json<|message|>$arguments",
            "to=functions.$name<|channel|>$id $id<|message|>$arguments",
            "<|channel|>commentary<|message|>",
            "<|channel|>final<|message|>",
            "<|start|>assistant",
            "<|end|>",
        ],
        sequels=["<|call|>"],
    ),
    "kimi_k2": ToolFormat(
        models="Kimi K2",
        calls=_in_section(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>",
            "functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        ),
        sequels=["<|tool_calls_section_end|>"],
        call_id=lambda name, index: f"functions.{name}:{index}",  # The model reads its ids back.
    ),
    "minimax-m2": ToolFormat(
        models="MiniMax-M2: <invoke> with <parameter>",
        calls=_in_section(
            "<minimax:tool_call>", "<invoke name=", '"$name">\n$arguments\n</invoke>', gap="\n"
        ),
        sequels=["</minimax:tool_call>"],
        syntax=Tags('<parameter name="', ('">',), "</parameter>"),
    ),
    "step3": ToolFormat(
        models="Step-3: <steptml:invoke>",
        calls=_in_section(
            "<｜tool_calls_begin｜>",
            "<｜tool_call_begin｜>",
            'function<｜tool_sep｜><steptml:invoke name="$name">\n$arguments\n</steptml:invoke>'
            "<｜tool_call_end｜>",
            gap="\n",
        ),
        sequels=["<｜tool_calls_end｜>"],
        syntax=Tags('<steptml:parameter name="', ('">',), "</steptml:parameter>"),
    ),
}

REASONING_FORMATS = {
    "deepseek-r1": ReasoningFormat("DeepSeek R1 and its distillations", always=True),
    "deepseek-v3": ReasoningFormat("DeepSeek V3.1"),
    "qwen3": ReasoningFormat("Qwen3, and others that may open with <think>"),
    "qwen3-thinking": ReasoningFormat("Qwen3-Thinking and QwQ", always=True),
    "glm45": ReasoningFormat("GLM-4.5 and 4.6"),
    "gpt-oss": ReasoningFormat(
        "gpt-oss: the analysis channel",
        start="<|channel|>analysis<|message|>",
        end="<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
    ),
    "kimi": ReasoningFormat("Kimi-VL-Thinking", start="◁think▷", end="◁/think▷"),
    "kimi_k2": ReasoningFormat("Kimi K2 Thinking"),
    "minimax": ReasoningFormat("MiniMax-M2", always=True),
    "step3": ReasoningFormat("Step-3", always=True),
}
