"""Input that has broken other engines. After each test the engine must be whole."""

import json
import math
from pathlib import Path

import pytest

from graftwork.api import Chat, RequestError
from tests.support.checkpoints import BOS_ID, EOS_ID, VOCAB_SIZE
from tests.support.engines import (
    ENDLESS,
    GREEDY,
    PROMPT,
    assert_at_rest,
    plain_request,
    small_engine,
    write_reciter,
)
from tests.support.reference import Reference
from tests.support.tokenizers import load_tokenizer, write_sentencepiece

CONTEXT = 64
FLOATS = [
    "temperature",
    "top_p",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
]


@pytest.fixture(scope="module")
def shared(tiny_llama):
    with small_engine(tiny_llama, context_length=CONTEXT, page_size=4) as engine:
        yield engine


@pytest.fixture
def engine(shared):
    """A request runs beside each test, and must be unharmed."""
    expected = plain_request(shared)
    beside = shared.generate(None, GREEDY, PROMPT, stream=True)
    yield shared
    assert list(beside)[-1]["output_ids"] == expected
    assert_at_rest(shared)


@pytest.fixture(scope="module")
def shared_reciter(tmp_path_factory):
    """Goes on from ^, ~, 1, 3 or 5. Two EOS ids are the model's, and a third the tokenizer's."""
    chains = [b"^go END!", "~한글😊.".encode(), [*b"12", 260], [*b"34", 261], [*b"56", EOS_ID]]
    path = write_reciter(tmp_path_factory.mktemp("reciter"), *chains, eos_token_id=260)
    Path(path, "generation_config.json").write_text('{"eos_token_id": [260, 261]}')
    with small_engine(path, json_model_override_args='{"rms_norm_eps": 1e-5}') as engine:
        yield engine


@pytest.fixture
def recite(shared_reciter):
    def recite(prompt, **params):
        """The result, having checked that a stream's chunks join up to it."""
        params = {"temperature": 0, "max_new_tokens": 12} | params
        whole = shared_reciter.generate(prompt, params, return_logprob=True)
        chunks = list(shared_reciter.generate(prompt, params, stream=True, incremental=True))
        meta = whole["meta_info"]
        assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
        assert [id_ for chunk in chunks for id_ in chunk["output_ids"]] == whole["output_ids"]
        assert chunks[-1]["meta_info"]["finish_reason"] == meta["finish_reason"]
        assert [entry[1] for entry in meta["output_token_logprobs"]] == whole["output_ids"]
        reason = meta["finish_reason"]
        return whole["text"], meta["completion_tokens"], reason.get("matched", reason["type"])

    yield recite
    assert_at_rest(shared_reciter)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"stop": "END"}, ("go ", 6, "END")),
        ({"stop": ["never", "END"], "no_stop_trim": True}, ("go END", 6, "END")),
        ({"stop": "END", "max_new_tokens": 6}, ("go ", 6, "END")),
        ({"stop": "END", "max_new_tokens": 5}, ("go EN", 5, "length")),
        ({"stop": "ENX", "max_new_tokens": 7}, ("go END!", 7, "length")),
        ({"stop": "END", "ignore_eos": True}, ("go ", 6, "END")),
        ({"stop": "END", "min_new_tokens": 10}, ("go ", 6, "END")),
        ({"stop": "^g", "max_new_tokens": 2}, ("go", 2, "length")),
        ({"stop_regex": "[A-Z]{3}"}, ("go ", 6, "[A-Z]{3}")),
        ({"stop_token_ids": [ord("E")]}, ("go ", 4, ord("E"))),
        ({"stop_token_ids": [ord("E")], "max_new_tokens": 4}, ("go ", 4, ord("E"))),
        ({"stop_token_ids": [ord("E")], "no_stop_trim": True}, ("go E", 4, ord("E"))),
        ({"stop_token_ids": [ord("D")], "stop": "END"}, ("go ", 6, "END")),
        ({"stop_token_ids": [ord("D")], "stop": "ENX"}, ("go EN", 6, ord("D"))),
        ({"stop_token_ids": [ord("E")], "ignore_eos": True}, ("go END!!!!!!", 12, "length")),
        ({"max_new_tokens": 0}, ("", 0, "length")),
    ],
)
def test_stops(recite, params, expected):
    assert recite("^", **params) == expected


def test_characters_split_over_tokens_arrive_whole(recite):
    assert recite("~", max_new_tokens=11) == ("한글😊.", 11, "length")
    assert recite("~", stop="😊") == ("한글", 10, "😊")
    assert recite("~", max_new_tokens=4) == ("한\ufffd", 4, "length")


@pytest.mark.parametrize(("prompt", "eos"), [("1", 260), ("3", 261), ("5", EOS_ID)])
def test_every_listed_eos_stops_unless_ignored(recite, prompt, eos):
    text = str(int(prompt) + 1)
    assert recite(prompt) == (text, 2, eos)
    assert recite(prompt, stop_token_ids=[9]) == (text, 2, eos)
    assert recite(prompt, ignore_eos=True) == (text, 12, "length")


@pytest.mark.parametrize("mode", ["auto", "slow"])
def test_a_first_word_keeps_its_space_unless_it_starts_a_reply(tmp_path_factory, mode):
    words = write_sentencepiece(tmp_path_factory.mktemp("words"))
    (ids,) = load_tokenizer(words).encode(["The quick brown fox"])
    cut = len(load_tokenizer(words).encode(["The"])[0])
    model = tmp_path_factory.mktemp("model")
    write_reciter(model, ids, vocab_size=400, tokenizer=False)
    params = GREEDY | {"max_new_tokens": len(ids) - cut}
    with small_engine(model, tokenizer_path=words, tokenizer_mode=mode) as engine:
        for continues, text in ((True, " quick brown fox"), (False, "quick brown fox")):
            assert engine.generate("The", params, continues_prompt=continues)["text"] == text
            chunks = engine.generate("The", params, continues_prompt=continues, stream=True)
            assert list(chunks)[-1]["text"] == text
        assert_at_rest(engine)


def test_a_chat_has_one_bos_on_every_path(engine):
    def prompt_ids(**call):
        call |= {"sampling_params": GREEDY, "return_logprob": True, "logprob_start_len": 0}
        return [entry[1] for entry in engine.generate(**call)["meta_info"]["input_token_logprobs"]]

    ids = engine.tokenizer.encode_chat(Chat(messages=[{"role": "user", "content": "Hi"}]))
    text = engine.tokenizer.decode(ids, skip_special_tokens=False)
    assert ids.count(BOS_ID) == 1
    assert prompt_ids(input_ids=ids) == prompt_ids(prompt=text) == ids
    assert prompt_ids(prompt=text, add_special_tokens=False) == ids
    assert prompt_ids(prompt="Hi", add_special_tokens=False) == list(b"Hi")


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_a_prompt_is_scored_whole_cached_or_not(engine, tiny_llama, new_tokens):
    prompt = list(range(40 + new_tokens, 60))
    scores = Reference(tiny_llama).logits(prompt).log_softmax(-1)
    expected = [None, *(float(scores[place, id_]) for place, id_ in enumerate(prompt[1:]))]
    call = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    for _ in range(2):
        meta = engine.generate(None, {"max_new_tokens": new_tokens}, prompt, **call)["meta_info"]
        found = [entry[0] for entry in meta["input_token_logprobs"]]
        assert found == pytest.approx(expected, abs=2e-3)
        assert len(meta["input_top_logprobs"]) == len(prompt)
        assert len(meta["output_token_logprobs"]) == new_tokens


def test_logprobs_ignore_the_filters_and_have_a_floor(engine):
    def top(count, **params):
        call = {"return_logprob": True, "top_logprobs_num": count}
        result = engine.generate("a", {"max_new_tokens": 1} | params, **call)
        json.dumps(result, allow_nan=False)
        return [entry[0] for entry in result["meta_info"]["output_top_logprobs"][0]]

    assert top(5, top_k=1) == pytest.approx(top(5), abs=1e-4)
    assert top(VOCAB_SIZE, min_new_tokens=1)[-1] == -9999
    assert top(5, logit_bias={1: 1e300}) == [0, -9999, -9999, -9999, -9999]


def test_tiny_values_are_nearly_greedy_in_half_precision(tiny_llama):
    tiny = [{"temperature": 1e-4}, {"temperature": 1e-30}, {"top_p": 1e-4}, {"top_p": 1e-300}]
    params = [GREEDY | {"temperature": 1, "sampling_seed": 0} | values for values in tiny]
    with small_engine(tiny_llama, dtype="float16") as engine:
        results = engine.generate(None, params, [PROMPT] * 4, return_logprob=True)
        json.dumps(results, allow_nan=False)
        assert [result["output_ids"] for result in results] == [plain_request(engine)] * 4
        assert_at_rest(engine)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1e300, "top_k": 10**30},
        {"repetition_penalty": 1e-300, "temperature": 1e-6},
        {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -1e300), "temperature": 1e-6},
        {"sampling_seed": -(10**30), "stream_interval": 2**31 - 1},
    ],
)
def test_extreme_values_give_finite_results(engine, params):
    result = engine.generate("a", GREEDY | {"temperature": 1} | params, return_logprob=True)
    json.dumps(result, allow_nan=False)
    assert len(result["output_ids"]) == 8


def test_numbers_must_be_finite(engine):
    for value in (math.nan, math.inf, -math.inf):
        for name, given in (*((name, value) for name in FLOATS), ("logit_bias", {"1": value})):
            with pytest.raises(RequestError, match=f"{name} must .*finite"):
                engine.generate("a", {name: given})


@pytest.mark.parametrize("token", [-1, VOCAB_SIZE, 2**32, 10**30, 1.5, None, "x"])
def test_ids_out_of_range(engine, token):
    for call in (
        {"input_ids": [1, token]},
        {"prompt": "a", "sampling_params": {"logit_bias": {token: 1}}},
        {"prompt": "a", "sampling_params": {"logit_bias": {str(token): 1}}},
        {"prompt": "a", "sampling_params": {"stop_token_ids": [token]}},
        {"prompt": "a", "return_logprob": True, "token_ids_logprob": [token]},
    ):
        with pytest.raises(RequestError, match=f"from 0 to {VOCAB_SIZE - 1}"):
            engine.generate(**call)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_tokens": 3}, "Did you mean max_new_tokens"),
        ({"x" * 10_000: 1}, "no sampling parameter"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 10**30}, "max_new_tokens"),
        ({"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"temperature": "hot" * 1000}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"min_p": 1.1}, "min_p"),
        ({"frequency_penalty": 2.1}, "frequency_penalty"),
        ({"presence_penalty": -2.1}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"n": 0}, "n is"),
        ({"n": 1025}, "1024"),
        ({"stop": ""}, "stop"),
        ({"stop": ["x"] * 33}, "32"),
        ({"stop": "x" * 1025}, "1024"),
        ({"stop": "\ud83d" * 1025}, "stop"),
        ({"stop_regex": "("}, "stop_regex"),
        ({"stop_token_ids": 3}, "stop_token_ids"),
        ({"ignore_eos": "no"}, "ignore_eos"),
        ({"min_new_tokens": 1, "stop_token_ids": list(range(VOCAB_SIZE))}, "no token"),
        ({"json_schema": "{"}, "json_schema is invalid"),
        ("greedy", "must be a dict"),
    ],
)
def test_invalid_parameters_get_a_short_message(engine, params, message):
    with pytest.raises(ValueError, match=message) as caught:
        engine.generate("a", params)
    assert caught.type is RequestError
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"prompt": None}, "exactly one"),
        ({"input_ids": [1]}, "exactly one"),
        ({"prompt": "", "add_special_tokens": False}, "prompt is empty"),
        ({"prompt": None, "input_ids": []}, "prompt is empty"),
        ({"prompt": None, "input_ids": [[1], []]}, "Item 1 .* empty"),
        ({"prompt": []}, "batch is empty"),
        ({"prompt": [1, 2]}, "input_ids"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"prompt": ["a", "b"], "sampling_params": [{}]}, "1 items for 2 prompts"),
        ({"prompt": ["a", "b"], "sampling_params": [{"n": 2}, {}]}, "n must be the same"),
        ({"prompt": ["a"] * 257, "sampling_params": {"n": 1024}}, "at most 262144"),
        ({"return_logprob": True, "top_logprobs_num": VOCAB_SIZE + 1}, f"at most {VOCAB_SIZE}"),
        ({"return_logprob": True, "logprob_start_len": 3}, "past the 2 prompt tokens"),
        ({"priority": 1}, "enable_priority_scheduling"),
        ({"rid": "a\nb"}, "printable"),
        ({"metadata": {"f": print}}, "JSON data"),
        ({"metadata": {"f": "\ud83d"}}, "JSON data"),
        ({"image_data": "cat.png"}, "Images are not supported.*LlamaForCausalLM"),
        ({"audio_data": "cat.wav"}, "audio_data is not supported"),
        ({"video_data": "cat.mp4"}, "video_data is not supported"),
        ({"lora_path": "adapter"}, "lora_path.* needs an engine with enable_lora"),
        ({"custom_logit_processor": "{}"}, "enable_custom_logit_processor"),
    ],
)
def test_invalid_calls(engine, call, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(**{"prompt": "a"} | call)


def test_a_stop_pattern_that_is_too_slow_fails_only_its_own_call(engine):
    params = ENDLESS | {"logit_bias": {ord("a"): 100}, "stop_regex": r"(a|aa|a?a)+\1\d"}
    with pytest.raises(RequestError, match="stop_regex takes too long"):
        engine.generate("a", params)


def test_a_seed_decides_the_draw_wherever_the_request_sits(engine):
    def seeded(seed):
        return {"max_new_tokens": 16, "ignore_eos": True, "sampling_seed": seed}

    results = engine.generate(["a"] * 5, list(map(seeded, (0, 0, 1, None, None))))
    first, second, *others = (tuple(result["output_ids"]) for result in results)
    assert first == second == tuple(engine.generate("a", seeded(0))["output_ids"])
    assert len({first, *others}) == 4


@pytest.mark.parametrize("length", [CONTEXT - 2, CONTEXT - 1, CONTEXT, CONTEXT + 1])
@pytest.mark.parametrize("limit", ["omitted", None, 0, 1])
def test_the_edge_of_the_context(engine, length, limit):
    params = {"ignore_eos": True} | ({} if limit == "omitted" else {"max_new_tokens": limit})
    promised = limit if isinstance(limit, int) else 0
    if length + promised >= CONTEXT:
        with pytest.raises(RequestError, match=f"{length} prompt tokens .* length of {CONTEXT}"):
            engine.generate(None, params, [1] * length)
        return
    meta = engine.generate(None, params, [1] * length)["meta_info"]
    assert (meta["finish_reason"]["type"], meta["prompt_tokens"]) == ("length", length)
    assert meta["completion_tokens"] == (0 if limit == 0 else CONTEXT - 1 - length)


def test_output_that_outgrows_the_pool_is_refused_or_ended(tiny_llama):
    with small_engine(tiny_llama, max_total_tokens=64, page_size=16) as engine:
        with pytest.raises(RequestError, match="come to 65, but the KV pool holds 64"):
            engine.generate(None, GREEDY | {"max_new_tokens": 25}, [1] * 40)
        results = engine.generate(None, ENDLESS, [[1] * 40, [2] * 40, [3]])
        assert [result["meta_info"]["finish_reason"]["length"] for result in results] == [
            24,
            24,
            63,
        ]
        assert_at_rest(engine)
