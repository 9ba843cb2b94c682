"""Writes calls as each family's chat template does, without the parsers' own tables."""

# ruff: noqa: RUF001 (some markers are spelt with full-width bars)

import json


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def bare(value):
    return value if isinstance(value, str) else dumps(value)


def each(calls, call, parameter=None, before="", between="", after=""):
    """Fill NAME, JSON and TAGS in `call`, and KEY and VALUE in `parameter`."""

    def tags(arguments):
        return "".join(
            parameter.replace("KEY", key).replace("VALUE", bare(value))
            for key, value in arguments.items()
        )

    texts = (
        call.replace("NAME", name)
        .replace("JSON", dumps(arguments))
        .replace("TAGS", tags(arguments) if parameter else "")
        for name, arguments in calls
    )
    return before + between.join(texts) + after


def pythonic(calls):
    written = (
        f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
        for name, arguments in calls
    )
    return f"[{', '.join(written)}]"


def form(call, **parts):
    return lambda calls: each(calls, call, **parts)


DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
FORMS = {
    "qwen": form('<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>', between="\n"),
    "qwen25 reversed": form('<tool_call>{"arguments":JSON,"name":"NAME"}</tool_call>'),
    "qwen3_coder": form(
        "<tool_call>\n<function=NAME>\nTAGS</function>\n</tool_call>",
        parameter="<parameter=KEY>\nVALUE\n</parameter>\n",
        between="\n",
    ),
    "llama3": form('{"name": "NAME", "parameters": JSON}', between="; "),
    "llama3 tagged": form('<|python_tag|>{"type": "function", "name": "NAME", "parameters": JSON}'),
    "pythonic": pythonic,
    "pythonic tagged": lambda calls: f"<|python_start|>{pythonic(calls)}<|python_end|>",
    "mistral": form(
        '{"name": "NAME", "arguments": JSON, "id": "a1b2c3d4e"}',
        before="[TOOL_CALLS][",
        between=", ",
        after="]",
    ),
    "mistral spaced": form(
        '{"name": "NAME", "arguments": JSON}', before="[TOOL_CALLS] [", between=", ", after="]"
    ),
    "mistral args": form("[TOOL_CALLS]NAME[ARGS]JSON"),
    "mistral ids": form("[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]JSON"),
    "deepseekv3": form(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nJSON\n```<｜tool▁call▁end｜>",
        between="\n",
        **DEEPSEEK,
    ),
    "deepseekv31": form(
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜>", **DEEPSEEK
    ),
    "glm": form(
        "<tool_call>NAME\nTAGS</tool_call>",
        parameter="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
        between="\n",
    ),
    "glm45 packed": form(
        "<tool_call>NAMETAGS</tool_call>",
        parameter="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    ),
    "gpt-oss": form(
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>JSON<|call|>",
        between="<|start|>assistant",
    ),
    "gpt-oss history": form(
        " to=functions.NAME<|channel|>commentary json<|message|>JSON<|call|>",
        between="<|start|>assistant",
    ),
    "kimi_k2": form(
        "<|tool_call_begin|>functions.NAME:17<|tool_call_argument_begin|>JSON<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "minimax-m2": form(
        '<invoke name="NAME">\nTAGS</invoke>\n',
        parameter='<parameter name="KEY">VALUE</parameter>\n',
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "step3": form(
        '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="NAME">\n'
        "TAGS</steptml:invoke><｜tool_call_end｜>\n",
        parameter='<steptml:parameter name="KEY">VALUE</steptml:parameter>\n',
        before="<｜tool_calls_begin｜>\n",
        after="<｜tool_calls_end｜>",
    ),
}
"""By the parser's name, and then a word for the variant."""
