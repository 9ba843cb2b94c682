# ruff: noqa: RUF001 (some markers are spelt with full-width bars)

import json
import sys
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from graftwork.api import ConfigurationError, RequestError
from graftwork.api.parsers import CallRules, ParserContext, PieceKind, Thinking, Tool
from graftwork.frontend.parsers import Parsers
from graftwork.registry import Setup
from graftwork.testing.parsers import calls_of, parse, text_of
from graftwork_text_parsers.detection import REASONING_SIGNS, TOOL_SIGNS, detect
from tests.support.tool_formats import FORMS

PARSERS = Parsers(Setup({}), None)
PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "flag": {"type": "boolean"},
    "data": {"type": "object"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "unit": {"$ref": "#/$defs/Unit"},
    "loop": {"$ref": "#/properties/loop"},
}
TOOLS = [Tool(name="f", parameters={"properties": PROPERTIES, "$defs": {"Unit": {"enum": ["1"]}}})]

REPEATABLE = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])

texts = st.text("ab1 \n\"'\\<>{}[](),:/é東\u2028", max_size=12)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
arguments = st.fixed_dictionaries(
    {},
    optional={"s": texts, "data": st.dictionaries(texts, values, max_size=2), "n": st.integers()},
)


def read(form, parts):
    return parse(PARSERS.tool_named(form.split()[0]).open(TOOLS), parts)


@settings(REPEATABLE, max_examples=150)
@given(st.sampled_from(list(FORMS)), st.lists(arguments, min_size=1, max_size=2))
def test_any_calls_come_back_whatever_the_split(form, all_arguments):
    calls = [("f", its) for its in all_arguments]
    text = FORMS[form](calls)
    whole = read(form, [text])
    assert (text_of(whole), calls_of(whole)) == ("", calls)
    assert read(form, text) == whole


@settings(REPEATABLE, max_examples=300)
@given(st.sampled_from(list(FORMS)), st.data())
def test_scrambled_calls_never_fail_and_never_depend_on_the_split(form, data):
    call = FORMS[form]([("f", {"s": "a", "n": 1}), ("f", {})])
    cuts = st.lists(st.integers(0, len(call)), min_size=2, max_size=2).map(sorted)
    text = "".join(call[start:end] for start, end in data.draw(st.lists(cuts, max_size=4)))
    text = call[: data.draw(st.integers(0, len(call)))] + text
    offset, whole = data.draw(st.integers(0, len(text))), read(form, [text])
    assert read(form, text) == read(form, [text[:offset], text[offset:]]) == whole


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", "007", "007"),
        ("s", "  indented\n", "  indented\n"),
        ("n", " 7 ", 7),
        ("n", "seven", "seven"),
        ("n", "NaN", "NaN"),
        ("flag", "True", True),
        ("data", "{'a': None}", {"a": None}),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("unit", "1", "1"),
        ("loop", "[1]", [1]),
        ("unknown", "word", "word"),
    ],
)
def test_bare_values_get_their_schemas_type(key, written, value):
    text = FORMS["qwen3_coder"]([("f", {key: written})])
    assert calls_of(read("qwen3_coder", [text])) == [("f", {key: value})]


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("qwen", '<tool_call>{"name": "f"}</tool_call>', {}),
        ("qwen", '<tool_call>{"name": "f", "arguments": null}</tool_call>', {}),
        ("qwen", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', {"n": 1}),
        (
            "qwen",
            '<tool_call>{"name": "f", "arguments": {"s": "</tool_call>"}}',
            {"s": "</tool_call>"},
        ),
        ("deepseekv31", "<｜tool▁call▁begin｜>f<｜tool▁sep｜><｜tool▁call▁end｜>", {}),
        ("pythonic", "[f(s='''it's)''', data={'a': true})]", {"s": "it's)", "data": {"a": True}}),
    ],
)
def test_what_models_also_write(form, text, expected):
    pieces = read(form, text)
    assert (text_of(pieces), calls_of(pieces)) == ("", [("f", expected)])


@pytest.mark.parametrize(
    "text",
    ["[f(1)]", "[f(s=open('x'))]", "[f(s=b'x')]", "[f(s='\\ud800')]", f"[f(n={'-' * 9000}1)]"],
    ids=range(5),
)
def test_python_that_is_not_plain_data_stays_text(text):
    assert text_of(read("pythonic", [text])) == text


@pytest.mark.parametrize("form", ["qwen", "qwen3_coder", "glm", "kimi_k2"])
def test_a_long_argument_streams_and_does_not_look_whole_if_cut_off(form):
    text = FORMS[form]([("f", {"s": "first half, second half"})]).split(" second")[0]
    stream = PARSERS.tool_named(form).open(TOOLS)
    assert text_of(stream.push(text), PieceKind.ARGUMENTS) == '{"s": "first half,'
    assert stream.push("", final=True) == []


@pytest.mark.parametrize(
    ("form", "unit"),
    [
        ("qwen", '<tool_call>{"arguments": {"a": "'),
        ("qwen", " "),
        ("pythonic", "[f(("),
        ("qwen3_coder", "<function=f><parameter=n>1"),
    ],
)
def test_the_work_grows_in_step_with_the_text(form, unit):
    def function_calls(size):
        count, text = 0, unit * (size // len(unit))

        def note(*_):
            nonlocal count
            count += 1

        sys.setprofile(note)
        try:
            read(form, text)
        finally:
            sys.setprofile(None)
        return count

    assert function_calls(4000) < 5 * function_calls(1000)


USER = "<|im_start|>user\nWhat do <think> and </think> mean? <think><|im_end|>\n"
TURN = "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "prompt", "state"),
    [
        ("qwen3", USER + TURN, Thinking.POSSIBLE),
        ("qwen3", USER + TURN + "<think>\n", Thinking.OPEN),
        ("qwen3", USER + TURN + "<think>\nLet me see", Thinking.OPEN),
        ("qwen3", USER + TURN + "<think>\n\n</think>\n\n", Thinking.CLOSED),
        ("qwen3", USER + TURN + "The answer is", Thinking.CLOSED),
        ("deepseek-v3", "<｜User｜>Hi<｜Assistant｜></think>", Thinking.CLOSED),
        ("deepseek-r1", "<｜User｜>Hi<｜Assistant｜><think>\n", Thinking.OPEN),
        (
            "deepseek-r1",
            "<｜Assistant｜>a<｜end▁of▁sentence｜><｜tool▁outputs▁end｜>",
            Thinking.POSSIBLE,
        ),
        ("deepseek-r1", "", Thinking.OPEN),
        ("glm45", "<|user|>\nHi<|assistant|>\n<think></think>", Thinking.CLOSED),
        ("gpt-oss", "<|start|>user<|message|>Hi<|end|><|start|>assistant", Thinking.POSSIBLE),
        ("minimax", "]~b]user\nHi[e~[\n]~b]ai\n<think>\n", Thinking.OPEN),
    ],
)
def test_the_prompt_tells_whether_the_model_is_thinking(name, prompt, state):
    assert PARSERS.reasoning_named(name).state_after(prompt) is state


@pytest.mark.parametrize(
    ("template", "tool", "reasoning"),
    [
        ("{{ messages }}", None, None),
        ("<tool_call>", "qwen", None),
        ("<tool_call> '<|im_start|>assistant\\n<think>\\n' enable_thinking", "qwen", "qwen3"),
        ("<tool_call> '<|im_start|>assistant\\n<think>\\n'", "qwen", "qwen3-thinking"),
        ("<tool_call>\\n<function= <parameter=", "qwen3_coder", None),
        ("[gMASK] <tool_call> <arg_key> <think></think>", "glm45", "glm45"),
        ("<｜Assistant｜><｜tool▁calls▁begin｜> ```json </think>", "deepseekv3", "deepseek-r1"),
        (
            "thinking is defined <｜Assistant｜></think><｜tool▁calls▁begin｜>",
            "deepseekv31",
            "deepseek-v3",
        ),
        ('<|start_header_id|> {"name": function name, "parameters": ', "llama3", None),
        ("<|channel|>analysis", "gpt-oss", "gpt-oss"),
    ],
)
def test_auto_goes_by_the_template(template, tool, reasoning):
    setup = Setup({"tool_call_parser": "auto", "reasoning_parser": "auto"})
    parsers = Parsers(setup, SimpleNamespace(chat_template=template))
    assert parsers.names == {"tool_call_parser": tool, "reasoning_parser": reasoning}


def test_every_detected_name_is_a_parser():
    assert all(map(PARSERS.tool_named, TOOL_SIGNS))
    assert all(map(PARSERS.reasoning_named, REASONING_SIGNS))
    assert detect(TOOL_SIGNS, "") is None


def test_mistrals_grammar_follows_its_template():
    setup, tokenizer = Setup({}), SimpleNamespace(chat_template="[TOOL_CALLS] [ARGS]")
    parser = setup.build(setup.lookup("tool_parser", "mistral"), ParserContext(tokenizer=tokenizer))
    tag = json.loads(parser.constrain(CallRules(tools=TOOLS))["structural_tag"])
    assert tag["structures"][0]["begin"] == "[TOOL_CALLS]f[ARGS]"
    assert len(parser.call_id("f", 0)) == 9


def test_wrong_names_and_a_missing_tokenizer_are_explained():
    with pytest.raises(RequestError, match=r"no tool-call parser named 'qwn'.*qwen3_coder"):
        PARSERS.tool_named("qwn")
    with pytest.raises(ConfigurationError, match="reasoning_parser needs a tokenizer"):
        Parsers(Setup({"reasoning_parser": "qwen3"}), None)
