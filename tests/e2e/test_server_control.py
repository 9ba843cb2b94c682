"""Tokens, scores, load, limits and the routes of a trainer."""

import base64
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from safetensors.torch import load_file, save

from tests.support import pacing
from tests.support.engines import wait_until
from tests.support.pacing import SLOW
from tests.support.servers import serve_here

LONG = {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}} | SLOW
SHORT = {"input_ids": [1, 70, 71], "sampling_params": {"max_new_tokens": 8, "temperature": 0}}
HELLO = [{"role": "user", "content": "Hello"}]
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def trained(served_model):
    options = {
        "max_running_requests": 2,
        "max_queued_requests": 1,
        "max_total_tokens": 9000,
        "enable_memory_saver": True,
        "enable_weights_cpu_backup": True,
        "enable_profiler": True,
        "enable_return_hidden_states": True,
        "dist_timeout": 60,
        "plugins": [pacing],
    }
    settings = {"admin_api_key": "root", "max_body_bytes": 5000, "max_weights_body_bytes": 10**7}
    with serve_here(served_model, server_options=settings, **options) as server:
        server.http.headers["authorization"] = "Bearer root"
        yield server


@pytest.fixture
def admin(trained):
    yield trained
    trained.call("/continue_generation")
    trained.post("/abort_request", abort_all=True)
    assert trained.wait_for_requests(running=0)["num_used_pages"] == 0


@pytest.fixture(scope="module")
def reference(served_model):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(served_model).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids]), output_hidden_states=True)


@pytest.fixture(scope="module")
def tokenizer(served_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(served_model)


@pytest.fixture(scope="module")
def weights(served_model):
    return load_file(f"{served_model}/model.safetensors")


def output_of(server):
    return server.call("/generate", **SHORT)["output_ids"]


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_tokenize_and_detokenize(server, tokenizer, prefix):
    texts, tokenize = ["Héllo", "b"], f"{prefix}/tokenize"
    ids = tokenizer(texts).input_ids
    expected = {"tokens": ids[0], "count": len(ids[0]), "max_model_len": 4096}
    assert server.call(tokenize, prompt=texts[0]) == expected
    assert server.call(tokenize, prompt=texts)["count"] == list(map(len, ids))
    assert server.call(tokenize, prompt="b", add_special_tokens=False)["tokens"] == ids[1][1:]
    chat = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert server.call(tokenize, messages=HELLO)["tokens"] == chat
    for tokens, text in ((ids, texts), (ids[0], texts[0]), ([], "")):
        assert server.call(f"{prefix}/detokenize", tokens=tokens) == {"text": text}
    for tokens in ([-1], [10**30], [1, [2]]):
        assert server.post(f"{prefix}/detokenize", tokens=tokens).status_code == 400


def test_scores_match_transformers(server, reference):
    body = {"query": [1, 70], "items": [[71], [72, 73]], "label_token_ids": [5, 9]}
    answer = server.call("/v1/score", **body)
    for item, scores in zip(body["items"], answer["scores"], strict=True):
        expected = reference([1, 70, *item]).logits[0, -1].softmax(-1)[[5, 9]]
        assert scores == pytest.approx(expected.tolist(), rel=1e-3)
    assert (answer["object"], answer["usage"]["prompt_tokens"]) == ("scoring", 7)
    huge = body | {"query": [1] * 1000, "items": [[1]] * 1000}
    assert server.post("/v1/score", **huge).json()["param"] == "items"


@pytest.mark.parametrize("stream", [False, True])
def test_token_ids_on_request(server, tokenizer, stream):
    extra = {"return_token_ids": True, "ignore_eos": True}
    settings = {"model": "m", "max_tokens": 5, "temperature": 0, "extra_body": extra}
    for answer in (
        server.openai.completions.create(prompt="Hello", stream=stream, **settings),
        server.openai.chat.completions.create(messages=HELLO, stream=stream, **settings),
    ):
        extras = [part.choices[0].model_extra for part in (answer if stream else [answer])]
        (prompt,) = [e["prompt_token_ids"] for e in extras if "prompt_token_ids" in e]
        params = {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True}
        native = server.call("/generate", input_ids=prompt, sampling_params=params)
        assert "Hello" in tokenizer.decode(prompt)
        assert [id_ for e in extras for id_ in e.get("token_ids", ())] == native["output_ids"]


def test_completions_without_a_tokenizer(tiny_llama):
    body = {"prompt": SHORT["input_ids"], "max_tokens": 8, "temperature": 0}
    with serve_here(tiny_llama, skip_tokenizer_init=True) as server:
        chunks = server.call("/v1/completions", **body, stream=True)
        assert [id_ for c in chunks for id_ in c["choices"][0]["token_ids"]] == output_of(server)
        for more in ({"prompt": "Hi"}, {"echo": True}, {"logprobs": 1}):
            assert "tokenizer" in server.post("/v1/completions", **body | more).json()["message"]


@pytest.mark.parametrize("count", [1, 3])
def test_the_last_hidden_state(admin, reference, count):
    body = {"return_hidden_states": True, "return_token_ids": True, "max_tokens": count}
    body |= {"messages": HELLO, "prompt": "Hello", "ignore_eos": True, "temperature": 0}
    for path in ("/v1/completions", "/v1/chat/completions"):
        (whole,) = admin.call(path, **body)["choices"]
        (last,) = admin.call(path, **body, stream=True)[-1]["choices"]
        ids = whole["prompt_token_ids"] + whole["token_ids"][:-1]
        expected = pytest.approx(reference(ids).hidden_states[-1][0, -1].tolist(), abs=1e-3)
        assert whole["hidden_states"] == expected
        assert last.get("delta", last)["hidden_states"] == expected


def test_what_a_router_discovers(server, served_model):
    info = server.http.get("/model_info").json()
    assert info == server.http.get("/get_model_info").json()
    assert (info["model_path"], info["served_model_name"]) == (served_model, "acme/tiny")
    assert (info["architectures"], info["is_generation"]) == (["LlamaForCausalLM"], True)
    assert server.http.get("/server_info").json()["dp_size"] == 1
    assert server.http.get("/v1/loads?dp_rank=1").status_code == 400


def test_load_a_full_queue_and_health_while_paused(admin):
    with admin.send("/generate", **LONG), admin.send("/generate", **LONG):
        admin.wait_for_requests(running=2)
        assert admin.call("/pause_generation", mode="in_place")["status"] == "ok"
        with admin.send("/generate", **LONG):
            admin.wait_for_requests(running=2, waiting=1)
            new = admin.http.get("/v1/loads?include=core").json()
            (load,), (old,) = new["loads"], admin.http.get("/get_load").json()
            assert (old["num_reqs"], old["num_waiting_reqs"], load["num_running_reqs"]) == (3, 1, 2)
            assert (
                old["num_tokens"] == new["aggregate"]["total_tokens"] > load["num_used_tokens"] > 0
            )

            refused = admin.post("/generate", **SHORT)
            assert (refused.status_code, refused.json()["code"]) == (503, 503)
            with pytest.raises(openai.InternalServerError, match="503"):
                admin.openai.completions.create(model="m", prompt="Hi", stream=True)
            assert admin.http.get("/health").status_code == 200


def test_abort_and_a_flush_that_waits(admin):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(admin.call, "/generate", **LONG, rid="long")
        admin.wait_for_requests(running=1)
        admin.call("/pause_generation", mode="in_place")
        assert admin.http.get("/flush_cache?timeout=0.1").status_code == 400
        flush = pool.submit(admin.http.post, "/flush_cache?timeout=30")
        assert admin.post("/abort_request", rid="long").content == b""
        assert answer.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert flush.result().text.startswith("Cache flushed.")
    assert "rid" in admin.post("/abort_request").json()["error"]["message"]
    for timeout in ("nan", "-1", "soon"):
        assert "timeout" in admin.http.get(f"/flush_cache?timeout={timeout}").text


def test_a_pause_without_a_body_aborts(admin):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(admin.call, "/generate", **LONG)
        admin.wait_for_requests(running=1)
        assert admin.http.post("/pause_generation").status_code == 200
        assert answer.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert "mode" in admin.post("/pause_generation", mode="nap").json()["error"]["message"]


def test_released_memory_gives_503_until_it_is_resumed(admin):
    before = output_of(admin)
    assert admin.call("/release_memory_occupation") is None
    assert admin.post("/generate", **SHORT).status_code == 503
    assert admin.call("/resume_memory_occupation", tags=["weights"]) is None
    assert admin.post("/generate", **SHORT).status_code == 503
    assert admin.call("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"]) is None
    assert output_of(admin) == before


def test_weights_from_tensors_and_from_disk(admin, served_model, weights):
    def send_file(content, query=""):
        headers = {"content-type": "Application/octet-stream; charset=binary"}
        return admin.http.post(f"{path}{query}", content=content, headers=headers)

    path, before = "/update_weights_from_tensor", output_of(admin)
    assert admin.call("/begin_weight_update")["success"]
    assert send_file(save(weights | {NORM: -weights[NORM]}), "?weight_version=7").json()["success"]
    assert admin.call("/end_weight_update")["success"]
    changed = output_of(admin)
    assert changed != before
    assert admin.http.get("/get_weight_version").json() == {"weight_version": "7"}

    pickled = base64.b64encode(pickle.dumps([(NORM, [1.0])])).decode()
    for refused in (
        admin.post(path, serialized_named_tensors=[pickled]),
        admin.post(path, serialized_named_tensors=[]),
        send_file(save({NORM: torch.ones(3)})),
        admin.post("/update_weights_from_disk", model_path="/absent/model"),
    ):
        assert (refused.status_code, refused.json()["success"]) == (400, False)
    for content, problem in [
        (save(weights)[:-1], "cut short"),
        (b"\x80\x04 a pickle", "safetensors format"),
        (b"", "safetensors format"),
        (save({}), "no tensors"),
    ]:
        assert problem in send_file(content).json()["message"]
    assert "--max-weights-body-bytes" in send_file(bytes(10**7 + 1)).json()["message"]
    assert output_of(admin) == changed

    encoded = base64.b64encode(save({NORM: weights[NORM]})).decode()
    assert admin.call(path, serialized_named_tensors=[encoded])["success"]
    assert output_of(admin) == before
    send_file(save({NORM: -weights[NORM]}))
    answer = admin.call("/update_weights_from_disk", model_path=served_model, weight_version="8")
    assert (answer["success"], answer["num_paused_requests"]) == (True, 0)
    result = admin.call("/generate", **SHORT)
    assert (result["output_ids"], result["meta_info"]["weight_version"]) == (before, "8")


def test_weights_from_a_trainers_group(admin, weights, monkeypatch):
    from torch.distributed import PrefixStore, ProcessGroupGloo, TCPStore

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    before, outputs = output_of(admin), []
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        port = listener.getsockname()[1]
        store = TCPStore(
            "127.0.0.1", port, 2, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        where = {"master_address": "127.0.0.1", "master_port": port, "backend": "gloo"}
        joined = pool.submit(
            admin.call, "/init_weights_update_group", **where, rank_offset=1, world_size=2
        )
        name = "weight_update_group"
        store = PrefixStore("cpu/", PrefixStore(f"{name}/", PrefixStore(name, store)))
        group = ProcessGroupGloo(store, 0, 2)
        assert joined.result()["success"]
        for tensor in (-weights[NORM], weights[NORM]):
            bucket = {"names": [NORM], "dtypes": ["float32"], "shapes": [list(tensor.shape)]}
            updated = pool.submit(admin.call, "/update_weights_from_distributed", **bucket)
            group.broadcast(tensor, 0).wait()
            assert updated.result()["success"]
            outputs.append(output_of(admin))
    assert outputs[0] != outputs[1] == before
    assert admin.call("/destroy_weights_update_group")["success"]
    assert admin.post("/destroy_weights_update_group").status_code == 400


def test_profiles(admin, tmp_path):
    body = {"output_dir": str(tmp_path), "activities": ["CPU"]}
    assert admin.post("/start_profile", **body).status_code == 200
    output_of(admin)
    assert admin.http.get("/stop_profile").status_code == 200
    assert wait_until(lambda: list(tmp_path.iterdir()))
    stages = admin.http.get("/profile?reset=true").json()
    assert max(stage["count"] for stage in stages.values()) >= 8
    assert all(stage["count"] < 8 for stage in admin.http.get("/profile").json().values())
