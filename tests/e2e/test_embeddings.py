"""Embeddings, labels and scores match transformers, through the Engine and over HTTP."""

import asyncio
import base64
import functools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from graftwork.api import (
    ConfigurationError,
    EngineError,
    Middleware,
    Observer,
    OverloadedError,
    Provider,
    RequestError,
    hookimpl,
)
from tests.support.checkpoints import edit_config
from tests.support.encoders import PAD_ID, POSITIONS, Checkpoint, unit
from tests.support.engines import PLATFORMS, small_engine, state, wait_until
from tests.support.pacing import pause_after
from tests.support.parity import branching_prompts, open_engine
from tests.support.servers import Server, serve_here

MOODS = ("sad", "calm", "glad")
TEXTS = ["A tree.", "", "Zweige und Blätter, 하늘", "A bush."]
PAIRS = [["Which tree?", "An oak, most likely."], ["Which tree?", "No."], ["Why?", "하늘"]]
POOLS = {
    "cls": lambda h: h[0],
    "max": lambda h: h.max(0).values,
    "mean": lambda h: h.mean(0),
    "mean_sqrt_len_tokens": lambda h: h.sum(0) / len(h) ** 0.5,
    "weightedmean": lambda h: torch.tensor(np.average(h, 0, range(1, len(h) + 1))).float(),
    "lasttoken": lambda h: h[-1],
}
CHUNKED = {"chunked_prefill_size": 24, "page_size": 4, "max_running_requests": 4}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda *how: Checkpoint(tmp_path_factory.mktemp("pooled"), *how))


def assert_close(results, expected):
    found = [result["embedding"] for result in results]
    np.testing.assert_allclose(found, torch.stack(list(expected)), atol=1e-4)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_every_mode_and_module(tmp_path, model_type, platform):
    model, prompts = Checkpoint(tmp_path, model_type), branching_prompts()
    head = model.add_every_module(list(POOLS))
    expected = [head(torch.cat([f(h) for f in POOLS.values()])) for h in map(model.run, prompts)]
    with open_engine(model.path, platform, is_embedding=True, **CHUNKED) as (engine, _):
        assert_close(results := engine.encode(input_ids=prompts), expected)
        assert [result["meta_info"]["cached_tokens"] for result in results] == [0] * len(prompts)
        assert state(engine)["num_cached_pages"] == 0


@pytest.mark.parametrize("platform", ["cpu", full("deferred")])
def test_a_decoder_pools_its_last_token_and_uses_the_cache(checkpoint, platform):
    model, prompts = checkpoint("llama"), branching_prompts()
    with open_engine(model.path, platform, is_embedding=True, **CHUNKED) as (engine, _):
        for _ in range(2):
            results = engine.encode(input_ids=prompts)
            assert_close(results, (unit(model.run(prompt)[-1]) for prompt in prompts))
        cached = [result["meta_info"]["cached_tokens"] for result in results]
        assert cached == [(len(prompt) - 1) // 4 * 4 for prompt in prompts]


def test_a_generator_embeds_without_its_head(tiny_llama):
    with small_engine(tiny_llama, enable_return_hidden_states=True) as engine:
        meta = engine.generate("Hi", {"max_new_tokens": 1}, return_hidden_states=True)["meta_info"]
        with pytest.raises(RequestError, match="is_embedding"):
            engine.encode("Hi")
    with small_engine(tiny_llama, is_embedding=True) as engine:
        assert_close([engine.encode("Hi")], [unit(torch.tensor(meta["hidden_states"][0][-1]))])
        with pytest.raises(RequestError, match="can't generate"):
            engine.generate("Hi")


def test_a_mean_starts_afresh_after_a_retraction(tmp_path):
    model, prompt = Checkpoint(tmp_path, "llama"), branching_prompts()[4]
    model.add_modules(("Pooling", {"pooling_mode_mean_tokens": True}))

    options = {"is_embedding": True, "chunked_prefill_size": 8}
    with ThreadPoolExecutor() as pool, open_engine(model.path, "cpu", **options) as (engine, _):
        engine.pause_generation()
        encoding = pool.submit(engine.encode, input_ids=prompt)
        pause_after(engine, 3, "retract")
        engine.continue_generation()
        result = encoding.result()
    assert result["meta_info"]["num_retractions"] == 1
    assert_close([result], [model.run(prompt).mean(0)])


@pytest.mark.parametrize(
    ("model_type", "platform"),
    [
        ("bert", "cpu"),
        ("xlm-roberta", "deferred"),
        ("qwen2", "cpu"),
        *(full(name, "cpu") for name in ("roberta", "gpt2", "gemma2", "gemma3_text", "mistral")),
        *(full(name, "deferred") for name in ("bert", "llama", "qwen3", "phi3", "mixtral")),
    ],
)
def test_classifiers(checkpoint, model_type, platform):
    model = checkpoint(model_type, MOODS)
    longest = random.Random(0).choices(range(2, 256), k=POSITIONS - 2 * ("roberta" in model_type))
    prompts = [*branching_prompts(), [5, PAD_ID, 6, 7, PAD_ID], longest]
    with open_engine(model.path, platform, skip_tokenizer_init=False, **CHUNKED) as (engine, _):
        assert_close(engine.encode(input_ids=prompts), map(model.run, prompts))
        assert_close(engine.rerank(PAIRS), (model.run_text(*pair) for pair in PAIRS))
        result, logits = engine.classify(TEXTS[0]), model.run_text(TEXTS[0])
        assert result["label"] == MOODS[logits.argmax()]
        assert result["probs"] == pytest.approx(logits.softmax(0).tolist(), abs=1e-4)
        with pytest.raises(RequestError, match=f"Item 1 .* over the limit of {len(longest)} "):
            engine.encode(input_ids=[[5], [*longest, 5]])


def test_a_cut_keeps_the_special_tokens(checkpoint):
    model, cut = checkpoint("bert", ("score",)), {"truncation": True, "max_length": 16}
    with small_engine(model.path, context_length=16, allow_auto_truncate=True) as engine:
        assert_close(engine.encode(TEXTS), (model.run_text(text, **cut) for text in TEXTS))
        assert_close(engine.rerank(PAIRS), (model.run_text(*p, **cut)[0] for p in PAIRS))


def test_settings_for_the_text(tmp_path):
    model = Checkpoint(tmp_path, "bert")
    model.add_modules(("Pooling", {"pooling_mode_cls_token": True}))
    model.write("sentence_bert_config.json", {"max_seq_length": 20, "do_lower_case": True})
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    model.write("config_sentence_transformers.json", prompts)
    with small_engine(model.path) as engine:
        assert engine.model_info.context_length == 20
        expected = model.run_text("q: a tree.")[0]
        assert_close([engine.encode("A Tree.", dimensions=5)], [expected[:5]])
        assert engine.update_weights_from_disk(model.path)[0]
        model.add_modules(("Pooling", {"pooling_mode": "max"}))
        assert "other pooling settings" in engine.update_weights_from_disk(model.path)[1]


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([("Normalize", None)], "not followed by Pooling"),
        ([("Pooling", {"pooling_mode": "median"})], "median"),
        ([("Pooling", {}), ("LSTM", {})], "LSTM is neither"),
        ([("Pooling", {}), ("Dense", {"in_features": 3, "out_features": 2})], "takes 3 values"),
    ],
)
def test_what_would_not_be_applied_is_refused(tmp_path, modules, message):
    model = Checkpoint(tmp_path, "bert")
    model.add_modules(*modules)
    with pytest.raises(ConfigurationError, match=message):
        small_engine(model.path)


def test_released_memory_comes_back(checkpoint):
    saver = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
    with small_engine(checkpoint("bert").path, **saver) as engine:
        before = engine.encode("A tree.")["embedding"]
        engine.release_memory_occupation()
        with pytest.raises(OverloadedError, match="released"):
            engine.encode("A tree.")
        engine.resume_memory_occupation()
        assert engine.encode("A tree.")["embedding"] == before


def test_other_refusals_at_start_up(checkpoint, tiny_llama, tmp_path):
    with pytest.raises(ConfigurationError, match="deterministic"):
        small_engine(tiny_llama, is_embedding=True, enable_deterministic_inference=True)
    with pytest.raises(ConfigurationError, match="with is_embedding"):
        small_engine(tiny_llama, is_embedding=True, model_impl="transformers")
    edit_config(shutil.copytree(checkpoint("bert").path, tmp_path / "m"), is_decoder=True)
    with pytest.raises(ConfigurationError, match="is_decoder"):
        small_engine(tmp_path / "m")


def test_middleware_observers_aborts_and_the_queue(checkpoint):
    model, ended = checkpoint("bert", ("score",)), []

    class Redact(Middleware):
        def process(self, request):
            if request.prompt == "refuse":
                raise RequestError("Not that.")
            return replace(request, prompt=request.prompt.replace("oak", "***"), metadata={"a": 1})

    class Note(Observer):
        def request_ended(self, record):
            ended.append((record.rid, record.metadata, len(record.prefills)))

    class Plugin:
        @hookimpl
        def graftwork_middleware(self):
            yield Provider("redact", Redact)

        @hookimpl
        def graftwork_observers(self):
            yield Provider("note", Note)

    hooks = {"plugins": [Plugin()], "middleware": ["redact"], "observers": ["note"]}
    with small_engine(model.path, max_running_requests=1, max_queued_requests=1, **hooks) as engine:
        results = asyncio.run(engine.async_rerank([["An oak?", "No oak."]], rid="r"))
        assert_close(results, [model.run_text("An ***?", "No ***.")[0]])
        assert ended == [("r_0", {"a": 1}, 1)]
        with pytest.raises(RequestError, match="Not that"):
            engine.encode(["fine", "refuse"])
        with pytest.raises(OverloadedError):
            engine.encode(TEXTS)
        engine.pause_generation()
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(engine.encode, "A tree.", rid="w")
            wait_until(lambda: state(engine)["num_waiting_reqs"])
            engine.abort_request("w")
            with pytest.raises(EngineError, match="aborted"):
                waiting.result()


def test_the_routes_of_an_embedding_model(checkpoint):
    model = checkpoint("bert")
    expected = [unit(model.run_text(text).mean(0)) for text in TEXTS]
    with serve_here(model.path) as server:
        create = functools.partial(server.openai.embeddings.create, model="m")
        for options in ({}, {"encoding_format": "float"}):  # The client's default is base64.
            answer = create(input=TEXTS, **options)
            assert_close([item.model_dump() for item in answer.data], expected)
        ids = model.tokenizer(TEXTS).input_ids
        assert (answer.model, answer.usage.total_tokens) == ("m", sum(map(len, ids)))
        [item] = create(input=ids[0], dimensions=8, encoding_format="base64").data
        short = np.frombuffer(base64.b64decode(item.embedding), "<f4")
        np.testing.assert_allclose(short, unit(expected[0][:8]), atol=1e-4)
        assert_close(server.call("/encode", input_ids=ids), expected)
        meta = server.call("/encode", text=TEXTS[0])["meta_info"]
        assert meta["prompt_tokens"] == len(ids[0])
        assert "completion_tokens" not in meta
        assert server.http.get("/health_generate").status_code == 200
        assert server.http.get("/model_info").json()["is_generation"] is False
        for path, body, message in [
            ("/v1/embeddings", {"input": []}, "input"),
            ("/v1/embeddings", {"input": ["a", [1]]}, "one kind"),
            ("/v1/embeddings", {"input": [[]]}, "empty"),
            ("/v1/embeddings", {"input": [9999]}, "token ids"),
            ("/v1/embeddings", {"input": "a" * 99}, "allow_auto_truncate"),
            ("/v1/embeddings", {"input": "a", "dimensions": 65}, "at most 64"),
            ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
            ("/v1/embeddings", {"input": "a", "priority": 1}, "enable_priority_scheduling"),
            ("/encode", {"text": "a", "image_data": "x"}, "image_data"),
            ("/encode", {}, "exactly one"),
            ("/v1/classify", {"input": "a"}, "sequence classification"),
            ("/v1/rerank", {"query": "a", "documents": ["b"]}, "sequence classification"),
            ("/generate", {"text": "a"}, "can't generate"),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "generate"),
        ]:
            response = server.post(path, **body)
            assert (response.status_code, message in response.text) == (400, True), response.text


def test_the_routes_of_a_cross_encoder(checkpoint):
    model = checkpoint("bert", ("score",))
    documents = [text for text in TEXTS if text]
    scores = [model.run_text("Which?", text).item() for text in documents]
    best = np.argsort(scores)[::-1].tolist()
    with serve_here(model.path) as server:
        ranked = server.call("/v1/rerank", query="Which?", documents=documents)
        assert [(r["index"], r["document"]) for r in ranked] == [(i, documents[i]) for i in best]
        assert [r["score"] for r in ranked] == pytest.approx(sorted(scores)[::-1], abs=1e-4)
        brief = {"top_n": 1, "return_documents": False}
        [top] = server.call("/v1/rerank", query="Which?", documents=documents, **brief)
        assert (top["index"], "document" in top) == (best[0], False)
        logits = model.run_text("Hi")
        assert_close([server.call("/classify", text="Hi")], [logits])
        probs = pytest.approx(logits.sigmoid().tolist(), abs=1e-4)
        [item] = server.call("/v1/classify", input="Hi")["data"]
        assert item == {"index": 0, "label": "score", "probs": probs, "num_classes": 1}


@pytest.mark.full
def test_several_workers(checkpoint, tmp_path):
    model = checkpoint("bert")
    flags = "--tokenizer-worker-num", "2", "--enable-metrics"
    with Server(tmp_path, model.path, *flags) as server, ThreadPoolExecutor(8) as pool:
        server.ready()
        texts = [f"Tree {index}" for index in range(64)]
        results = pool.map(lambda text: server.call("/encode", text=text), texts)
        assert_close(results, (unit(model.run_text(text).mean(0)) for text in texts))
        assert "Traceback" not in server.log
