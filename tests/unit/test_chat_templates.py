"""Choosing and rendering chat templates, and agreement with transformers."""

import json

import pytest
from transformers import AutoTokenizer

from graftwork.api import Chat, ConfigurationError, RequestError
from tests.support.checkpoints import write_tokenizer
from tests.support.tokenizers import load_tokenizer, write_sentencepiece

USER = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "add"}}


@pytest.fixture
def renderer(tmp_path):
    """Builds a function from a chat to its text. `own` is the checkpoint's template."""
    write_tokenizer(tmp_path)

    def renderer(own=None, **options):
        if own is not None:
            (tmp_path / "chat_template.jinja").write_text(own)
        tokenizer = load_tokenizer(tmp_path, **options)

        def render(*messages, **fields):
            ids = tokenizer.encode_chat(Chat(messages=messages, **fields))
            return tokenizer.decode(ids, skip_special_tokens=False)

        return render

    return renderer


@pytest.mark.parametrize("kind", ["smollm", "auto", "slow"])
def test_ids_are_those_of_transformers(kind, smollm, tmp_path):
    path = smollm if kind == "smollm" else write_sentencepiece(tmp_path)
    ours = load_tokenizer(path, tokenizer_mode="slow" if kind == "slow" else "auto")
    theirs = AutoTokenizer.from_pretrained(path)
    texts = ["Hello, world!", "The  lazy dog\nand 한글 🦜 ", "a</s>b"]
    assert ours.encode(texts) == theirs(texts)["input_ids"]
    messages = [USER, {"role": "assistant", "content": "Hello"}, USER]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode_chat(Chat(messages=messages)) == expected


@pytest.mark.parametrize(
    ("arguments", "seen"),
    [
        ('{"a": 1}', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        ("", {}),
        (None, {}),
        ("[1]", {"arguments": "[1]"}),
        ('{"a": ', {"arguments": '{"a": '}),
    ],
)
def test_tool_arguments_always_arrive_as_a_mapping(renderer, arguments, seen):
    render = renderer("{{ messages[0].content + messages[0].tool_calls[0].function|tojson }}")
    call = {"function": {"arguments": arguments}}
    text = render({"role": "assistant", "content": None, "tool_calls": [call]}, USER)
    assert json.loads(text) == {"arguments": seen}


@pytest.mark.parametrize("chosen", [False, True])
@pytest.mark.parametrize("expression", ["messages.__class__.__name__", "messages.append(1)"])
def test_every_template_is_sandboxed(renderer, tmp_path, chosen, expression):
    template = "{% if peek %}{{ " + expression + " }}{% endif %}fine"
    (tmp_path / "mine.jinja").write_text(template)
    render = renderer(chat_template=str(tmp_path / "mine.jinja")) if chosen else renderer(template)
    with pytest.raises(RequestError, match="unsafe"):
        render(USER, template_variables={"peek": True})
    assert render(USER) == "fine"


@pytest.mark.parametrize("name", ["chat_template", "messages", "bos_token", "tokenize"])
def test_a_variable_cannot_replace_the_template_or_its_inputs(renderer, name):
    with pytest.raises(RequestError, match=f"can't set {name}"):
        renderer()(USER, template_variables={name: "{{ 1 }}"})


def test_a_templates_own_refusal_is_passed_on_briefly(renderer):
    render = renderer("{{ raise_exception('Roles must alternate: ' + messages[0].content) }}")
    with pytest.raises(RequestError, match="Roles must alternate") as caught:
        render({"role": "user", "content": "x" * 10_000})
    assert len(str(caught.value)) < 300


def test_developer_is_system_unless_the_template_knows_it(renderer):
    message = {"role": "developer", "content": ""}
    assert renderer("{{ messages[0].role }}")(message) == "system"
    assert renderer("{# developer #}{{ messages[0].role }}")(message) == "developer"


def test_a_model_without_a_template_names_the_option(renderer):
    with pytest.raises(RequestError, match="chat_template set to"):
        renderer("")(USER)
    expected = "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert renderer("", chat_template="chatml")(USER) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-2", "<s>[INST] <<SYS>>\nObey\n<</SYS>>\n\nHi [/INST] Yo </s><s>[INST] Hi [/INST]"),
        ("vicuna_v1.1", "<s>Obey USER: Hi ASSISTANT: Yo</s>USER: Hi ASSISTANT:"),
    ],
)
def test_the_built_in_templates(renderer, name, expected):
    render, system = renderer("", chat_template=name), {"role": "system", "content": "Obey"}
    assert render(system, USER, {"role": "assistant", "content": "Yo"}, USER) == expected
    assert render(USER).endswith(("<s>[INST] Hi [/INST]", "questions. USER: Hi ASSISTANT:"))
    with pytest.raises(RequestError, match="turns of user and assistant"):
        render(USER, {"role": "tool", "content": "4"})


def test_named_templates(renderer, tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools|length }} tools")
    render = renderer("plain")
    assert (render(USER), render(USER, tools=[TOOL])) == ("plain", "1 tools")
    assert renderer(chat_template="tool_use")(USER, tools=[TOOL] * 2) == "2 tools"


@pytest.mark.parametrize("name", ["mine.jinja", "MINE.JSON"])
def test_a_template_file_from_windows(renderer, tmp_path, name):
    template = "é\n{{ messages[0].content }}\n"
    text = json.dumps({"chat_template": template}, indent=1) if "JSON" in name else template
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert renderer(chat_template=str(tmp_path / name))(USER) == "é\nHi"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mine.jinja", b"{{ messages }}\n{% if %}", "line 2"),
        ("mine.jinja", b"", "never reads"),
        ("mine.jinja", "{{ messages }}".encode("utf-16"), "not UTF-8"),
        ("mine.json", b'{"roles": ["user"]}', '"chat_template" key'),
    ],
)
def test_a_bad_template_file_stops_the_start(renderer, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigurationError, match=f"{name} .*{message}"):
        renderer(chat_template=str(tmp_path / name))


def test_a_template_that_adds_arguments_to_a_text_gets_json(renderer):
    render = renderer("{{ 'Call ' + messages[0].tool_calls[0].function.arguments }}")
    call = {"function": {"name": "f", "arguments": '{"city":"東京"}'}}
    text = render({"role": "assistant", "content": None, "tool_calls": [call]}, USER)
    assert text == 'Call {"city": "東京"}'
