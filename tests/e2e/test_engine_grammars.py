"""Grammars in a running engine, on a random model that follows none by itself."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest

from graftwork.api import ConfigurationError, EngineError, Provider, RequestError, hookimpl
from graftwork.runner.grammars.library import MAX_COMPILES_AT_ONCE
from tests.support.checkpoints import EOS_ID, TURN_START, TURN_START_ID
from tests.support.engines import PLATFORMS, assert_at_rest, small_engine, state, wait_until
from tests.support.pacing import pause_after
from tests.support.parity import open_engine
from tests.support.processes import is_running
from tests.support.schemas import BOOLEAN, INTEGER, array, record

BACKENDS = ("llguidance", "xgrammar", "outlines")
SCHEMA = record(ok=BOOLEAN, city={"enum": ["東京", "Zürich"]})
TAG = {"structures": [{"begin": "<a>", "schema": {"const": 1}}], "triggers": ["<a"]}
ONE = {"type": "json_schema", "json_schema": {"const": 1}}
SPACES = dict.fromkeys(b" \t\r\n", 100)


@pytest.fixture(scope="module")
def _engine(tiny_llama):
    with small_engine(tiny_llama, grammar_backend="llguidance", reasoning_parser="qwen3") as engine:
        yield engine


@pytest.fixture
def engine(_engine):
    yield _engine
    assert_at_rest(_engine)


@pytest.fixture(scope="module")
def _moody(tiny_llama):
    options = {"grammar_backend": "moody", "grammar_compile_timeout": 600, "grammar_cache_mb": 3}
    with small_engine(tiny_llama, plugins=["tests.support.grammar_plugin"], **options) as engine:
        yield engine


@pytest.fixture
def moody(_moody):
    yield _moody
    assert_at_rest(_moody)


def answer(engine, prompt="<think></think>", **parameters):
    result = engine.generate(prompt, {"max_new_tokens": 300, "sampling_seed": 0} | parameters)
    assert result["meta_info"]["finish_reason"]["type"] == "stop", result["text"]
    return result["text"]


def is_compiling(log):
    """Whether the process that wrote the last line of a compile's log is alive."""
    try:
        return is_running(psutil.Process(int(log.read_text().split()[-1])))
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("platform", "backend"),
    [
        *((platform, "llguidance") for platform in PLATFORMS),
        *(pytest.param("deferred", name, marks=pytest.mark.full) for name in BACKENDS[1:]),
    ],
)
def test_sharing_a_batch_through_retraction_and_abort_changes_no_output(
    tiny_llama, platform, backend
):
    greedy = {"temperature": 0, "max_new_tokens": 40}
    kinds = [{"regex": "([a-f][0-9]-){12}"}, {"ignore_eos": True}, {"json_schema": SCHEMA}]
    parameters = [greedy | kind for kind in kinds * 2]
    prompts = [f"Prompt {index}" for index in range(len(parameters))]
    options = {"max_total_tokens": 128, "schedule_conservativeness": 0, "page_size": 4}
    options |= {"grammar_backend": backend, "constrained_json_max_whitespace_cnt": 1}
    with open_engine(tiny_llama, platform, skip_tokenizer_init=False, **options) as (
        engine,
        counters,
    ):
        alone = [engine.generate(*pair) for pair in zip(prompts, parameters, strict=True)]
        assert answer(engine, regex="x+", logit_bias={EOS_ID: 100}, max_new_tokens=2) == "x"
        engine.pause_generation()
        doomed = engine.generate(
            "Doomed",
            {"regex": "x+", "ignore_eos": True, "max_new_tokens": 120},
            stream=True,
            rid="doomed",
        )
        batch = engine.generate(prompts, parameters, stream=True)
        pause_after(engine, 10)
        engine.abort_request("doomed")
        engine.continue_generation()
        last = {chunk["index"]: chunk for chunk in batch}
        together = [last[index] for index in range(len(prompts))]
        assert list(doomed)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
        assert platform == "cpu" or counters.overlapped_replays
    assert [r["output_ids"] for r in together] == [r["output_ids"] for r in alone]
    assert any(together[index]["meta_info"]["num_retractions"] for index in (2, 3, 5))
    assert re.fullmatch(kinds[0]["regex"], together[3]["text"])
    jsonschema.validate(json.loads(together[5]["text"]), SCHEMA)


def test_whitespace_is_bounded_so_the_object_closes(engine):
    text = answer(engine, json_schema=SCHEMA, logit_bias=SPACES)
    jsonschema.validate(json.loads(text), SCHEMA)
    assert max(map(len, re.findall(r"\s+", text))) == 16


@pytest.mark.parametrize(
    ("options", "run"),
    [
        ({"constrained_json_whitespace_pattern": r"\t?"}, {"\t"}),
        pytest.param(
            {"constrained_json_disable_any_whitespace": True}, set(), marks=pytest.mark.full
        ),
    ],
)
def test_whitespace_options(tiny_llama, options, run):
    with small_engine(tiny_llama, **options) as engine:
        text = answer(engine, json_schema=SCHEMA, logit_bias=SPACES)
    assert set(re.findall(r"\s+", text)) == run


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grammar_backend": "xgrammar"}, "one of: llguidance, outlines"),
        ({"constrained_json_max_whitespace_cnt": 2}, "exclude each other"),
        ({}, "whitespace_pattern can't be used"),
    ],
)
def test_unusable_whitespace_patterns_are_refused_at_start_up(tiny_llama, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        small_engine(tiny_llama, constrained_json_whitespace_pattern="(", **options)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"json_schema": {"properties": {"a": "string"}}}, "#/properties/a must be an object"),
        ({"json_schema": {"$ref": "#/$defs/gone"}}, "points to nothing"),
        ({"json_schema": {"$ref": "other.json"}}, "points to nothing"),
        ({"json_schema": {"$ref": "#"}}, "json_schema can't be used"),
        ({"json_schema": {"type": "text"}}, "type at # is invalid"),
        ({"json_schema": {"required": "a"}}, "required at # is invalid"),
        ({"json_schema": "{'a': 1}"}, "json_schema is invalid"),
        ({"json_schema": "false"}, "allows no answer"),
        ({"json_schema": "null"}, "must be an object"),
        ({"json_schema": INTEGER | {"minimum": 2, "maximum": 1}}, "json_schema can't be used"),
        ({"json_schema": '{"items":' * 70 + "{}" + "}" * 70}, "at most 64 deep"),
        ({"json_schema": "[" * 100_000}, "at most 64 deep"),
        ({"json_schema": {"enum": [{1, 2}]}}, "must be JSON"),
        ({"json_schema": array(INTEGER, uniqueItems=True)}, "uniqueItems at #. No installed"),
        ({"json_schema": {"propertyNames": {"maxLength": 2}}}, "Names .* grammar_backend=xgrammar"),
        ({"json_schema": {"oneOf": [INTEGER, {}], "x-guidance": {"lenient": True}}}, "oneOf"),
        ({"regex": "(a"}, "regex can't be used"),
        ({"regex": "a" * 300_000}, "at most 262144 characters"),
        ({"regex": "\ud83d"}, "valid Unicode"),
        ({"regex": 5}, "regex is invalid"),
        ({"regex": "a", "ebnf": "b"}, "regex and ebnf exclude each other"),
        ({"regex": "a", "structural_tag": TAG}, "regex would have no effect"),
        ({"regex": "(", "structural_tag": TAG | {"at_least_one": True}}, "regex can't be used"),
        ({"ebnf": 'start ::= "a'}, "ebnf can't be used"),
        ({"structural_tag": {"structures": []}}, "structural_tag is invalid"),
        ({"structural_tag": {"structures": [{"begin": "a"}], "triggers": ["b"]}}, "exactly one"),
        ({"structural_tag": {"format": ONE}}, "this format .* grammar_backend=xgrammar"),
        ({"structural_tag": {"format": ONE | {"json_schema": {"not": {}}}}}, "No installed"),
        ({"structural_tag": {"format": ONE | {"json_schema": {"$ref": "#/a"}}}}, "points to"),
        ({"structural_tag": {"format": {"type": "token", "token": 5}}}, "No installed"),
        ({"structural_tag": {"format": "json"}}, "structural_tag is invalid"),
        ({"thinking_budget": -1}, "thinking_budget is invalid"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(engine, parameters, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        engine.generate("Hi", parameters)
    assert len(str(refusal.value)) < 1000


@pytest.mark.parametrize(
    ("options", "parameters", "cause"),
    [
        ({"grammar_backend": "none"}, {"regex": "a"}, "grammar_backend is none"),
        ({"grammar_backend": "outlines"}, {"ebnf": "a"}, "ebnf.*=llguidance or xgrammar"),
        ({"skip_tokenizer_init": True}, {"regex": "a"}, "needs a tokenizer"),
        ({}, {"thinking_budget": 5}, "needs an engine with a reasoning_parser"),
    ],
)
def test_what_the_engine_lacks_is_named(tiny_llama, options, parameters, cause):
    with small_engine(tiny_llama, **options) as engine, pytest.raises(RequestError, match=cause):
        engine.generate(input_ids=[5], sampling_params=parameters)


def test_beside_a_tag_that_must_open_the_answer_either_grammar_is_followed(engine):
    either = {"regex": "<[b-c]>", "structural_tag": TAG | {"at_least_one": True}}
    either["structural_tag"] |= {"stop_after_first": True}
    batch = [either | {"logit_bias": {ord(letter): 100}} for letter in "abc"]
    results = engine.generate(["<think></think>"] * 3, batch)
    assert [result["text"] for result in results] == ["<a>1", "<b>", "<c>"]


def test_triggered_json_tags_in_a_format_need_no_special_backend(engine):
    layout = {"type": "triggered_tags", "triggers": ["<a"], "at_least_one": True}
    layout |= {"tags": [{"begin": "<a>", "content": ONE, "end": "</a>"}], "stop_after_first": True}
    tag = {"type": "structural_tag", "format": layout}
    assert answer(engine, structural_tag=json.dumps(tag)) == "<a>1</a>"


@pytest.mark.full
def test_xgrammar_takes_other_formats(tiny_llama):
    word = {"type": "const_string", "value": "so "}
    xml = {"type": "json_schema", "style": "qwen_xml", "json_schema": record(ok={"const": 1})}
    with small_engine(tiny_llama, grammar_backend="xgrammar") as engine:

        def follow(layout, **parameters):
            return answer(engine, structural_tag={"format": layout}, **parameters)

        assert follow({"type": "sequence", "elements": [word, ONE]}) == "so 1"
        assert re.fullmatch(r"\s*<parameter=ok>\s*1\s*</parameter>\s*", follow(xml))
        spacious = {"type": "json_schema", "json_schema": SCHEMA, "max_whitespace_cnt": 2}
        jsonschema.validate(json.loads(follow(spacious, logit_bias=SPACES)), SCHEMA)
        for layout, cause in [
            ({"type": "poem"}, "poem"),
            ({}, "type"),
            (ONE | {"any_order": True}, "together with any_order"),
            ({"type": "sequence"}, "elements: Field required"),
            (word | {"valeu": "a"}, "field 'valeu'"),
            (ONE | {"json_schema": {"not": {}}}, "can't enforce not"),
        ]:
            with pytest.raises(RequestError, match=cause):
                follow(layout)
        with pytest.raises(RequestError, match="Put regex within"):
            follow(word, regex="a")
        assert_at_rest(engine)


def test_eos_waits_for_the_minimum_unless_the_grammar_is_over(engine):
    eager = {"logit_bias": {EOS_ID: 100}, "regex": "a{1,6}"}
    assert answer(engine, **eager) == "a"
    assert answer(engine, **eager, min_new_tokens=3) == "aaa"
    assert answer(engine, **eager, min_new_tokens=30) == "aaaaaa"
    assert answer(engine, **eager, ignore_eos=True) == "aaaaaa"


def test_a_stop_token_of_the_callers_ends_a_complete_answer(engine):
    stop = {"stop_token_ids": [TURN_START_ID], "logit_bias": {TURN_START_ID: 100}}
    assert answer(engine, regex="a{3,9}", **stop) == "aaa"


def test_a_special_token_is_allowed_only_where_the_grammar_spells_it(engine):
    keen = {"logit_bias": {TURN_START_ID: 100}}
    assert len(answer(engine, regex="[ -~]{12}", **keen)) == 12
    result = engine.generate("Hi", {"ebnf": f'root ::= "{TURN_START}"', **keen})
    assert result["output_ids"] == [TURN_START_ID, EOS_ID]


def test_top_logprobs_stay_finite_where_one_token_is_allowed(engine):
    result = engine.generate(
        "<think></think>", {"regex": "a"}, return_logprob=True, top_logprobs_num=5
    )
    top = result["meta_info"]["output_top_logprobs"][0]
    assert [logprob for logprob, *_ in top] == [0, *[-9999] * 4]


def test_a_processor_that_leaves_no_token_fails_its_request(engine):
    with pytest.raises(EngineError, match="no token"):
        engine.generate(
            "<think></think>",
            {"regex": "a", "custom_params": {"token_ids": [ord("a")]}},
            logit_processors=["disallowed_tokens"],
        )


@pytest.mark.parametrize(
    ("prompt", "first", "thought"),
    [
        ("On <think>", "{", r"(?s).{1,5}</think>"),
        ("Off <think></think>", "<", ""),
        ("Unset", "<", r"(?s)<think>.{1,5}</think>"),
        ("Unset", "{", ""),
    ],
)
def test_the_grammar_starts_where_thinking_ends(engine, prompt, first, thought):
    bias = {ord(first): 100, EOS_ID: 200}
    text = answer(engine, prompt, json_schema=SCHEMA, thinking_budget=5, logit_bias=bias)
    reply = text.rpartition("</think>")[2]
    assert re.fullmatch(thought, text.removesuffix(reply))
    jsonschema.validate(json.loads(reply), SCHEMA)


def test_a_budget_ends_thinking_without_a_grammar(engine):
    parameters = {"thinking_budget": 3, "max_new_tokens": 14, "logit_bias": {ord("z"): 100}}
    assert engine.generate("<think>", parameters)["text"] == "zzz</think>zzz"
    assert engine.generate("<think></think>", parameters)["text"] == "z" * 14


@pytest.mark.parametrize(
    ("prompt", "first", "count"),
    [
        ("<think>", "z", len("zzz</think>")),
        ("<think></think>", "z", 0),
        ("Unset", "<", len("<think><<<</think>")),
        ("Unset", "z", 0),
    ],
)
def test_thinking_is_counted_up_to_its_end_marker(engine, prompt, first, count):
    parameters = {"thinking_budget": 3, "regex": "z{4}", "logit_bias": {ord(first): 100}}
    assert engine.generate(prompt, parameters)["meta_info"]["reasoning_tokens"] == count
    *_, last = engine.generate(prompt, parameters, stream=True, incremental=True)
    assert last["meta_info"]["reasoning_tokens"] == count


def test_thinking_that_is_cut_off_counts_whole(engine):
    result = engine.generate("<think>", {"max_new_tokens": 4, "logit_bias": {ord("z"): 100}})
    assert result["meta_info"]["reasoning_tokens"] == 4


def test_a_slow_compile_holds_only_its_own_requests(moody, tmp_path):
    go = tmp_path / "go"
    slow = {"regex": f"wait:{go}"}
    with ThreadPoolExecutor(2) as threads:
        kept = threads.submit(answer, moody, **slow)
        dropped = threads.submit(moody.generate, "Hi", slow, rid="dropped")
        wait_until(lambda: state(moody)["num_waiting_reqs"] == 2)
        assert answer(moody, regex="quick") == "quick"
        moody.abort_request("dropped")
        assert dropped.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert not kept.done()
        go.touch()
        assert kept.result() == "wait"


def test_compiles_that_nobody_waits_for_give_way(tiny_llama, tmp_path):
    cues = [tmp_path / str(number) for number in range(MAX_COMPILES_AT_ONCE)]
    logs = [cue.with_suffix(".log") for cue in cues]
    slow = [{"regex": f"wait:{cue}"} for cue in cues]
    options = {"grammar_backend": "moody", "grammar_compile_timeout": 600}
    with (
        ThreadPoolExecutor(2) as threads,
        small_engine(tiny_llama, plugins=["tests.support.grammar_plugin"], **options) as engine,
    ):
        threads.submit(engine.generate, ["Hi"] * len(slow), slow)
        wait_until(lambda: all(log.exists() and log.read_text() for log in logs))
        engine.abort_request(abort_all=True)
        assert threads.submit(answer, engine, regex="quick").result(60) == "quick"
        wait_until(lambda: not any(is_compiling(log) for log in logs))

        logs[0].unlink()
        pending = threads.submit(engine.generate, "Hi", slow[0])
        wait_until(lambda: logs[0].exists() and logs[0].read_text())
        engine.pause_generation(mode="in_place")
    assert isinstance(pending.exception(60), EngineError)
    wait_until(lambda: not is_compiling(logs[0]))


def test_a_backend_that_is_not_named_is_built_before_any_request(tiny_llama):
    built = []

    class Plugin:
        @hookimpl
        def graftwork_grammar_backends(self):
            yield Provider("mine", lambda context: built.append(context) or object())

    others = [f"grammar-{name}" for name in BACKENDS]
    with small_engine(tiny_llama, plugins=[Plugin()], disable_plugins=others):
        assert len(built) == 1


def test_the_cache_is_used_and_bounded(moody, tmp_path):
    (go := tmp_path / "go").touch()
    counts = []
    for others in ("", "a", "bc"):
        assert [answer(moody, regex=letter) for letter in others] == list(others)
        assert answer(moody, regex=f"wait:{go}") == "wait"
        counts.append(go.with_suffix(".log").read_text().count("compiled"))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize(
    ("cue", "error", "cause"),
    [
        ("crash", RequestError, "crashed the compiler"),
        ("hoard", RequestError, "MemoryError"),
        ("raise", EngineError, "no mask today"),
        ("dawdle", RequestError, "too complex"),
    ],
)
def test_a_backend_that_misbehaves_fails_one_request(moody, cue, error, cause):
    with ThreadPoolExecutor(1) as threads:
        neighbour = threads.submit(answer, moody, regex="n{100}")
        with pytest.raises(error, match=cause):
            moody.generate("Hi", {"regex": cue})
        assert neighbour.result() == "n" * 100


def test_a_compile_that_never_ends_fails_its_request(tiny_llama, tmp_path):
    options = {"grammar_backend": "moody", "grammar_compile_timeout": 0.5}
    with small_engine(tiny_llama, plugins=["tests.support.grammar_plugin"], **options) as engine:
        with pytest.raises(RequestError, match=r"grammar_compile_timeout \(0.5 s\)"):
            engine.generate("Hi", {"regex": f"wait:{tmp_path}/never"})
        assert_at_rest(engine)
