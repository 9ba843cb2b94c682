"""What depends on the checkpoint, on the engine's options or on middleware."""

import json
import shutil
from pathlib import Path

import openai
import pytest

from tests.support import pacing
from tests.support.checkpoints import EOS_ID, write_checkpoint
from tests.support.pacing import SLOW
from tests.support.servers import serve_here
from tests.support.tokenizers import write_sentencepiece

HELLO = [{"role": "user", "content": "Hello"}]
LONG = 4000


def both_ways(create, **settings):
    """The text of the one choice, which must be the same whole and streamed."""
    (whole,) = create(model="m", **settings).choices
    parts = [chunk.choices[0] for chunk in create(model="m", stream=True, **settings)]
    if "messages" in settings:
        text, streamed = whole.message.content, [part.delta.content or "" for part in parts]
    else:
        text, streamed = whole.text, [part.text for part in parts]
    assert "".join(streamed) == text
    return text


def test_a_leading_space_is_kept_where_text_is_continued(tmp_path):
    from transformers import AutoTokenizer

    write_sentencepiece(tmp_path)
    write_checkpoint(tmp_path, tokenizer=False, vocab_size=400, bos_token_id=1, eos_token_id=2)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    word = tokenizer.convert_tokens_to_ids("▁the")
    forced = {"logit_bias": {str(word): 100}, "max_tokens": 2}
    everything = tokenizer.decode(
        [*tokenizer.encode("Hello"), word, word], skip_special_tokens=True
    )
    unfinished = [*HELLO, {"role": "assistant", "content": "Near"}]

    with serve_here(str(tmp_path)) as server:
        complete, chat = server.openai.completions.create, server.openai.chat.completions.create
        assert "Hello" + both_ways(complete, prompt="Hello", **forced) == everything
        assert both_ways(chat, messages=HELLO, **forced) == "the the"
        carry_on = {"continue_final_message": True}
        assert both_ways(chat, messages=unfinished, extra_body=carry_on, **forced) == " the the"

        (echo,) = complete(model="m", prompt="Hello", echo=True, logprobs=0, **forced).choices
        assert echo.text == everything == "Hello the the"
        assert echo.logprobs.tokens == ["<s>", " Hello", " the", " the"]
        assert echo.logprobs.text_offset == [0, 0, 5, 9]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_gets_through_middleware(served_model, stream):
    async def count(request, call_next):
        seen.append(request.url.path)
        return await call_next(request)

    seen, body = [], {"prompt": "Hi", "max_tokens": LONG, "ignore_eos": True, "stream": stream}
    body |= SLOW
    with serve_here(served_model, count, plugins=[pacing], max_running_requests=1) as server:
        with server.send("/v1/completions", **body):
            before = server.wait_for_requests(running=1)
            with server.send("/v1/completions", **body):
                server.wait_for_requests(running=1, waiting=1)
            server.wait_for_requests(running=1)
        after = server.wait_for_requests(running=0)
    assert after["num_steps"] - before["num_steps"] < LONG / 2
    assert after["num_used_pages"] == 0
    assert seen.count("/v1/completions") == 2


def test_tiny_sampling_values_are_nearly_greedy_in_half_precision(tiny_llama):
    settings = {"prompt": "Hello", "max_tokens": 8, "logprobs": 2, "ignore_eos": True}
    with serve_here(tiny_llama, dtype="float16") as server:
        greedy, *others = [
            server.call("/v1/completions", **settings, **tiny)["choices"][0]["logprobs"]
            for tiny in ({"temperature": t} for t in (0, 1e-4, 1e-30))
        ]
        others += [server.call("/v1/completions", **settings, top_p=1e-4)["choices"][0]["logprobs"]]
    for scores in others:
        assert scores["tokens"] == greedy["tokens"]
        assert all(-9999 <= value <= 0 for top in scores["top_logprobs"] for value in top.values())


def test_a_request_that_outgrows_the_pool_is_refused_or_ends(served_model):
    with serve_here(served_model, max_total_tokens=64) as server:
        chat = server.openai.chat.completions.create
        with pytest.raises(openai.BadRequestError, match="KV pool holds 64"):
            chat(model="m", messages=HELLO, max_tokens=100)
        answer = chat(model="m", messages=HELLO, n=3, extra_body={"ignore_eos": True})
    assert [choice.finish_reason for choice in answer.choices] == ["length"] * 3


def test_a_base_model_with_two_end_tokens(tmp_path, tiny_llama):
    model = Path(shutil.copytree(tiny_llama, tmp_path / "base"))
    (model / "chat_template.jinja").unlink()
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [65, 66]}))
    with serve_here(str(model)) as server:
        for end in (65, 66, EOS_ID):
            body = {"prompt": "Hi", "max_tokens": 3, "logit_bias": {end: 100}}
            (stopped,) = server.call("/v1/completions", **body)["choices"]
            (ignored,) = server.call("/v1/completions", **body, ignore_eos=True)["choices"]
            assert (stopped["finish_reason"], stopped["matched_stop"]) == ("stop", end)
            assert ignored["finish_reason"] == "length"
        with pytest.raises(openai.BadRequestError, match="template"):
            server.openai.chat.completions.create(model="m", messages=HELLO)


def test_generate_streams_deltas_when_the_engine_is_told_to(tiny_llama):
    body = {"text": "Hi", "sampling_params": {"temperature": 0, "max_new_tokens": 40}}
    with serve_here(tiny_llama, incremental_streaming_output=True) as server:
        whole, chunks = (
            server.call("/generate", **body),
            server.call("/generate", **body, stream=True),
        )
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert [token for chunk in chunks for token in chunk["output_ids"]] == whole["output_ids"]
