"""Valid requests, judged by the openai client and by transformers."""

import asyncio
import json

import openai
import pytest
from safetensors.torch import load_file

from tests.support.checkpoints import BOS_ID, EOS_ID, TURN_START_ID
from tests.support.servers import Server, read_events

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
# Random weights would otherwise give broken UTF-8 and stop at random.
LETTERS = {str(letter): 50 for letter in b"abcdefghijklmnopqrstuvwxyz"}
GREEDY = {"temperature": 0, "logit_bias": LETTERS}


@pytest.fixture(scope="module")
def tokenizer(served_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(served_model)


@pytest.fixture(scope="module")
def reference(served_model):
    """The logprobs that follow each of some ids."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(served_model)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1).detach()


def chat(server, messages=HELLO, **settings):
    return server.openai.chat.completions.create(model="m", messages=messages, **settings)


def complete(server, prompt="Hello", **settings):
    return server.openai.completions.create(model="m", prompt=prompt, **settings)


def test_models(server):
    (card,) = server.openai.models.list()
    assert (card.id, card.owned_by, card.max_model_len) == ("acme/tiny", "sglang", 4096)
    assert server.openai.models.retrieve("acme/tiny") == card
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("other")


@pytest.mark.parametrize("path", ["/health", "/health_generate", "/ready"])
def test_health(server, path):
    response = server.http.get(path)
    assert (response.status_code, response.content) == (200, b"")


@pytest.mark.parametrize("path", ["/server_info", "/get_server_info"])
def test_server_info_has_the_options_of_engine_and_server(server, served_model, path):
    info = server.http.get(path).json()
    assert (info["model_path"], info["max_running_requests"]) == (served_model, 4)
    assert (info["host"], info["port"], info["log_level"]) == ("127.0.0.1", server.port, "info")


def test_generate_takes_vectors(server, served_model):
    rows = load_file(f"{served_model}/model.safetensors")["model.embed_tokens.weight"][[5, 6]]
    params = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    by_id = server.call("/generate", input_ids=[5, 6], sampling_params=params)
    by_vector = server.call("/generate", input_embeds=rows.tolist(), sampling_params=params)
    assert by_vector["output_ids"] == by_id["output_ids"]


def test_generate_matches_transformers(server, reference):
    params = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    result = server.call("/generate", text="Hello", sampling_params=params, return_logprob=True)
    expected = reference([BOS_ID, *b"Hello", *result["output_ids"]])[5:-1].max(-1)
    meta = result["meta_info"]
    assert result["output_ids"] == expected.indices.tolist()
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    assert logprobs == pytest.approx(expected.values.tolist(), abs=2e-3)
    assert (meta["prompt_tokens"], meta["finish_reason"]["type"]) == (6, "length")


def test_generate_takes_put_and_what_routers_and_benchmarks_add(server):
    body = {"text": "Hi", "sampling_params": {"max_new_tokens": 2}, "rid": "mine", "model": None}
    body |= {"lora_path": None, "logprob_start_len": -1, "return_logprob": False, "stream": False}
    body |= {"log_metrics": True, "no_logs": False, "data_parallel_rank": 0, "image_data": None}
    assert server.http.put("/generate", json=body).json()["meta_info"]["id"] == "mine"


def test_a_body_from_a_file_with_bom_and_crlf(server):
    body = {"text": "é", "sampling_params": {"max_new_tokens": 1}}
    saved = json.dumps(body, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    assert server.http.post("/generate", content=saved).json()["meta_info"]["prompt_tokens"] == 3


def test_generate_streams_a_batch_cumulatively(server):
    body = {"text": ["One", "Two"], "sampling_params": {**GREEDY, "max_new_tokens": 20}}
    whole = server.call("/generate", **body)
    response = server.post("/generate", **body, stream=True)
    assert response.headers["content-type"].startswith("text/event-stream")
    for index, result in enumerate(whole):
        chunks = [chunk for chunk in read_events(response.text) if chunk["index"] == index]
        assert all(result["text"].startswith(chunk["text"]) for chunk in chunks)
        assert chunks[-1]["output_ids"] == result["output_ids"]


def test_every_form_of_prompt_gives_the_same_completion(server):
    ids = [BOS_ID, *b"Hello"]
    forms = ["Hello", ["Hello"], ids, [ids]]
    (text,) = {complete(server, prompt, **GREEDY).choices[0].text for prompt in forms}
    assert len(text) == 16


def test_raw_prompts_can_turn_off_added_specials(server):
    bare = {"add_special_tokens": False}
    assert complete(server, max_tokens=1, extra_body=bare).usage.prompt_tokens == 5
    result = server.call("/generate", text="Hello", sampling_params={"max_new_tokens": 1}, **bare)
    assert result["meta_info"]["prompt_tokens"] == 5


def test_samples_of_a_batch_are_in_order_and_count_each_prompt_once(server):
    settings = {"n": 2, "max_tokens": 5, "echo": True, "logit_bias": LETTERS, "seed": 3}
    whole = complete(server, ["One", "Three"], **settings)
    assert [choice.text[:-5] for choice in whole.choices] == ["One", "One", "Three", "Three"]
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (10, 30)

    *chunks, last = complete(
        server, ["One", "Three"], **settings, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], 30)
    assert {chunk.id for chunk in chunks} == {last.id}


def test_usage_is_streamed_only_on_request(server):
    plain = list(complete(server, **GREEDY, stream=True))
    assert all(chunk.choices and chunk.usage is None for chunk in plain)
    text = ""
    options = {"continuous_usage_stats": True}
    for chunk in complete(server, **GREEDY, stream=True, stream_options=options):
        text += chunk.choices[0].text
        assert chunk.usage.completion_tokens == len(text)


def test_cached_tokens_are_reported_and_a_salt_partitions_them(server):
    def cached(salt):
        usage = complete(server, "x" * 100, max_tokens=1, extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens

    assert cached("first") is None
    assert 0 < cached("first") <= 100
    assert cached("second") is None


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_lm_eval_scores_a_prompt_cold_and_cached(server, reference, max_tokens):
    text = f"{max_tokens} is how many tokens follow this prompt, which fills a few pages."
    ids = [BOS_ID, *text.encode()]
    expected = reference(ids)
    complete(server, ids, max_tokens=1, extra_body={"cache_salt": "warm"})
    for salt in ("cold", "warm"):
        settings = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
        (choice,) = complete(server, [ids], **settings, extra_body={"cache_salt": salt}).choices
        scores = choice.logprobs
        assert choice.text.startswith(text)
        assert len(scores.tokens) == len(scores.top_logprobs) == len(ids) + max_tokens
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.text_offset == [0, *range(len(text) + max_tokens)]
        wanted = [expected[place, token].item() for place, token in enumerate(ids[1:])]
        assert scores.token_logprobs[1 : len(ids)] == pytest.approx(wanted, abs=2e-3)
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == pytest.approx(expected.max(-1).values[: len(best)].tolist(), abs=2e-3)


def test_offsets_count_characters_and_streamed_logprobs_join_up(server):
    settings = {"echo": True, "logprobs": 2, "max_tokens": 3, **GREEDY}
    (whole,) = complete(server, "é<|turn|>!", **settings).choices
    assert whole.logprobs.tokens == ["<s>", "\\xc3", "\\xa9", "<|turn|>", "!", *whole.text[-3:]]
    assert whole.logprobs.text_offset == [0, 0, 0, 1, 9, 10, 11, 12]
    parts = [c.choices[0].logprobs for c in complete(server, "é<|turn|>!", **settings, stream=True)]
    for field in ("tokens", "text_offset"):
        joined = [item for part in parts for item in getattr(part, field)]
        assert joined == getattr(whole.logprobs, field)


@pytest.mark.parametrize(("skip", "offsets"), [(True, [0, 0]), (False, [0, 8])])
def test_offsets_follow_skipped_special_tokens(server, skip, offsets):
    settings = {"logit_bias": {str(TURN_START_ID): 100}, "max_tokens": 2, "logprobs": 0}
    (choice,) = complete(server, **settings, extra_body={"skip_special_tokens": skip}).choices
    assert (choice.text, choice.logprobs.text_offset) == ("" if skip else "<|turn|>" * 2, offsets)


def test_masked_tokens_have_a_finite_logprob(server):
    body = {"messages": HELLO, "max_tokens": 1, "min_tokens": 1, "top_k": 1}
    answer = server.call("/v1/chat/completions", **body, logprobs=True, top_logprobs=5)
    top = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert [-30 < entry["logprob"] < 0 for entry in top] == [True] * 5
    params = {"max_new_tokens": 1, "min_new_tokens": 1}
    result = server.call(
        "/generate",
        text="Hi",
        sampling_params=params,
        return_logprob=True,
        token_ids_logprob=[EOS_ID],
    )
    assert result["meta_info"]["output_token_ids_logprobs"] == [[[-9999, EOS_ID, None]]]


@pytest.mark.parametrize("character", ["한", "😟", "\u2028"])
def test_streams_hold_whole_characters(server, character):
    # Among random draws from its bytes, the character comes up now and then.
    bias = {str(byte): 1e4 for byte in character.encode()}
    body = {
        "logit_bias": bias,
        "temperature": 100,
        "top_k": -1,
        "max_tokens": 100,
        "n": 4,
        "seed": 0,
    }
    events = server.call("/v1/chat/completions", messages=HELLO, logprobs=True, stream=True, **body)
    texts, raws = [""] * 4, [b""] * 4
    for (choice,) in (event["choices"] for event in events):
        texts[choice["index"]] += choice["delta"].get("content", "")
        for entry in choice["logprobs"]["content"] if choice["logprobs"] else ():
            raws[choice["index"]] += bytes(entry["bytes"])
    assert texts == [raw.decode(errors="replace") for raw in raws]
    assert any(character in text for text in texts)


@pytest.mark.parametrize("case", ["matches", "diverges", "runs out"])
def test_no_part_of_a_stop_string_is_streamed(server, case):
    settings = {"seed": 5, "temperature": 2, "logit_bias": LETTERS, "max_tokens": 12}
    free = complete(server, **settings).choices[0].text
    stop = {"matches": free[6:9], "diverges": free[6:8] + "!", "runs out": free[-2:] + "!"}[case]
    expected = (free.partition(stop)[0], "stop", stop) if stop in free else (free, "length", None)

    (whole,) = complete(server, **settings, stop=stop).choices
    parts = [chunk.choices[0] for chunk in complete(server, **settings, stop=stop, stream=True)]
    assert (whole.text, whole.finish_reason, whole.matched_stop) == expected
    streamed = "".join(part.text for part in parts)
    assert (streamed, parts[-1].finish_reason, parts[-1].matched_stop) == expected


def test_every_route_honours_the_seed(server):
    shared = {"temperature": 2, "top_k": -1, "logit_bias": LETTERS}

    def native(seed):
        params = shared | {"sampling_seed": seed, "max_new_tokens": 16}
        return server.call("/generate", text="Hello", sampling_params=params)["text"]

    def completion(seed):
        return complete(server, seed=seed, extra_body=shared).choices[0].text

    def reply(seed):
        return chat(server, seed=seed, max_tokens=16, extra_body=shared).choices[0].message.content

    for route in (native, completion, reply):
        assert route(0) == route(0) != route(1)
    assert native(7) == completion(7)


def test_the_checkpoints_sampling_defaults_are_for_chat_only(server):
    settings = {"max_tokens": 16, "logit_bias": LETTERS}
    assert len({c.message.content for c in chat(server, n=3, seed=0, **settings).choices}) == 1
    assert len({c.text for c in complete(server, n=3, seed=0, **settings).choices}) == 3


@pytest.mark.parametrize(
    ("request_fields", "template_arguments"),
    [
        ({}, {}),
        ({"tools": TOOLS}, {"tools": TOOLS}),
        ({"tools": TOOLS, "tool_choice": "none"}, {}),
        ({"chat_template_kwargs": {"mood": "brief"}}, {"mood": "brief"}),
        ({"response_format": {"type": "text"}, "best_of": 1, "user": "me"}, {}),
    ],
)
def test_chat_sees_the_ids_that_transformers_makes(
    server, tokenizer, reference, request_fields, template_arguments
):
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, **template_arguments)
    assert ids["input_ids"].count(BOS_ID) == 1
    assert_prompt_is(ids["input_ids"], server, reference, HELLO, **request_fields)


def assert_prompt_is(ids, server, reference, messages, **fields):
    answer = chat(server, messages, max_tokens=1, logprobs=True, top_logprobs=3, extra_body=fields)
    top = [entry.logprob for entry in answer.choices[0].logprobs.content[0].top_logprobs]
    assert answer.usage.prompt_tokens == len(ids)
    assert top == pytest.approx(reference(ids)[-1].topk(3).values.tolist(), abs=2e-3)


def test_chat_continues_a_final_message(server, tokenizer, reference):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    ids = tokenizer.encode("<|turn|>user: Hello</s><|turn|>assistant: Well")
    assert_prompt_is(ids, server, reference, messages, continue_final_message=True)


def test_text_parts_are_text(server, tokenizer, reference):
    messages = [{"role": "user", "content": [{"type": "text", "text": "{{ 1 + 1 }}"}]}]
    ids = tokenizer.encode("<|turn|>user: {{ 1 + 1 }}</s><|turn|>assistant: ")
    assert_prompt_is(ids, server, reference, messages)


@pytest.mark.parametrize(
    ("arguments", "rendered"),
    [
        ('{"city":"Oslo"}', {"city": "Oslo"}),
        ("[1]", {"arguments": "[1]"}),
        ('{"ci', {"arguments": '{"ci'}),
    ],
)
def test_tool_history(server, tokenizer, reference, arguments, rendered):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    text = f"<|turn|>assistant: {json.dumps(rendered)}</s><|turn|>tool: Rain</s><|turn|>assistant: "
    assert_prompt_is(tokenizer.encode(text), server, reference, messages)


def test_the_async_client_assembles_a_stream_into_the_whole_answer(server):
    settings = {"model": "m", "messages": HELLO, "n": 2, "logprobs": True, **GREEDY}
    settings |= {"max_tokens": 3, "max_completion_tokens": 8}

    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            whole = await client.chat.completions.create(**settings)
            return whole, [
                c async for c in await client.chat.completions.create(**settings, stream=True)
            ]

    whole, chunks = asyncio.run(ask())
    assert (whole.object, whole.model, whole.usage.completion_tokens) == (
        "chat.completion",
        "m",
        16,
    )
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    for choice in whole.choices:
        first, *parts, last = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert (first.delta.role, first.delta.content) == ("assistant", "")
        assert "".join(part.delta.content for part in parts) == choice.message.content
        tokens = [entry.token for part in parts for entry in part.logprobs.content]
        assert tokens == [entry.token for entry in choice.logprobs.content]
        assert last.finish_reason == choice.finish_reason == "length"


def test_the_async_client_echoes_and_scores_as_the_sync_one_does(server):
    settings = {"model": "m", "prompt": "Hello", "echo": True, "logprobs": 2, **GREEDY}

    async def streamed():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            stream = await client.completions.create(**settings, stream=True)
            return [chunk.choices[0] async for chunk in stream]

    (whole,), parts = server.openai.completions.create(**settings).choices, asyncio.run(streamed())
    assert "".join(part.text for part in parts) == whole.text
    scores = [value for part in parts for value in part.logprobs.token_logprobs]
    assert scores == pytest.approx(whole.logprobs.token_logprobs, abs=1e-4)


def test_chat_without_a_limit_fills_the_context(server):
    answer = chat(server, [{"role": "user", "content": "x" * 4050}], **GREEDY)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (4095, "length")


def test_smollm_answers_the_openai_client(tmp_path, smollm):
    question = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
    with Server(tmp_path, smollm, "--sampling-defaults", "openai") as server:
        answer = chat(server.ready(), question, temperature=0, max_tokens=40)
        chunks = chat(server, question, temperature=0, max_tokens=40, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        again = chat(server, question, max_tokens=1)
    assert "Paris" in streamed
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
        streamed,
        "stop",
    )
    assert again.usage.prompt_tokens_details is None
