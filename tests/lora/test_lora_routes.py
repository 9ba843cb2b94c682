"""Adapters over HTTP, and through front ends that share a step loop."""

import httpx
import openai
import pytest

from graftwork import Engine
from graftwork_routes_anthropic.routes import AnthropicRoutes
from graftwork_routes_responses.routes import ResponsesRoutes
from graftwork_server.openai.routes import OpenAIRoutes
from graftwork_server.routes.native import NativeRoutes
from tests.support.adapters import check_mixed
from tests.support.engines import GREEDY, PROMPT, small_engine
from tests.support.reference import LOGPROBS
from tests.support.servers import Server, serve_here

ADMIN = {"authorization": "Bearer sesame"}
BASE = "acme/tiny:v1"


@pytest.fixture(scope="module")
def server(tiny_llama, mixed):
    routes = (NativeRoutes, OpenAIRoutes, AnthropicRoutes, ResponsesRoutes)
    paths = {name: mixed[name].path for name in ("all", "layer")}
    options = {"lora_paths": paths, "served_model_name": BASE, "max_total_tokens": 1024}
    keys = {"admin_api_key": "sesame"}
    with serve_here(tiny_llama, server_options=keys, routes=routes, **options) as server:
        yield server


def test_loading_and_unloading_need_the_admin_key(server, mixed):
    def post(verb, headers=ADMIN):
        return server.http.post(f"/{verb}_lora_adapter", json=body, headers=headers)

    body = {"lora_name": "new", "lora_path": mixed["vocabulary"].path, "pinned": None}
    assert [post(verb, {}).status_code for verb in ("load", "unload")] == [401, 401]
    loaded = post("load").json()
    assert (loaded["success"], list(loaded["loaded_adapters"])) == (True, ["all", "layer", "new"])
    given = {"input_ids": [PROMPT] * 2, "sampling_params": GREEDY, "lora_path": ["new", None]}
    results = server.call("/generate", **given, **LOGPROBS)
    for name, result in zip(("vocabulary", None), results, strict=True):
        mixed[name].assert_matches(PROMPT, result)
    assert [post(verb).status_code for verb in ("load", "unload", "unload")] == [400, 200, 400]
    assert "'new'" in post("unload").json()["error_message"]


def test_models_lists_names_that_work(server, mixed):
    cards = list(server.openai.models.list())
    assert [card.id for card in cards] == [BASE, f"{BASE}:all", f"{BASE}:layer"]
    assert server.openai.models.retrieve(f"{BASE}:all").parent == BASE
    cases = [(card.id, {}, name) for card, name in zip(cards, (None, "all", "layer"), strict=True)]
    cases += [("any:all", {"lora_path": "layer"}, "all"), (BASE, {"lora_path": "layer"}, "layer")]
    for model, extra, name in cases:
        answer = server.openai.completions.create(
            model=model, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=1, extra_body=extra
        )
        expected = mixed[name].logits(PROMPT)[-1].log_softmax(0).max().item()
        assert answer.choices[0].logprobs.token_logprobs == pytest.approx([expected], abs=2e-3)


def test_no_route_answers_for_an_absent_adapter(server):
    model, messages = f"{BASE}:absent", [{"role": "user", "content": "Hi"}]
    with pytest.raises(openai.BadRequestError, match="'absent'"):
        server.openai.chat.completions.create(model=model, messages=messages, stream=True)
    for field, value in {"model": model, "lora_path": "absent"}.items():
        for route, body in {
            "responses": {"input": "Hi"},
            "messages": {"messages": messages},
        }.items():
            refused = server.post(f"/v1/{route}", **body, **{field: value})
            assert (refused.status_code, "'absent'" in refused.text) == (400, True)
        body = {"query": "a", "items": ["b"], "label_token_ids": [1], field: value}
        scored = server.post("/v1/score", **body)
        assert (scored.status_code, scored.json()["param"]) == (400, field)


@pytest.mark.full
def test_front_ends_share_their_adapters(tiny_llama, mixed):
    options = {"in_process": False, "enable_lora": True, "skip_tokenizer_init": True}
    with (
        small_engine(tiny_llama, **options) as owner,
        owner.share() as ticket,
        Engine.join(ticket) as guest,
    ):
        assert guest.load_lora_adapter("all", mixed["all"].path).success
        check_mixed(owner, {"all": mixed["all"]}, [PROMPT], 2)
        assert owner.unload_lora_adapter("all").success
        assert guest.list_lora_adapters() == {}


@pytest.mark.full
def test_a_server_with_several_workers(tiny_llama, mixed, tmp_path):
    flags = ["--tokenizer-worker-num", "2", "--admin-api-key", "sesame", "--max-lora-rank", "16"]
    flags += ["--lora-paths", f"all={mixed['all'].path}", f"layer={mixed['layer'].path}"]
    with Server(tmp_path, tiny_llama, *flags) as server:
        body = {"lora_name": "rslora", "lora_path": mixed["rslora"].path}
        assert server.ready().http.post("/load_lora_adapter", json=body, headers=ADMIN).is_success
        for name in ["all", "layer", "rslora"] * 6:  # Each on a connection of its own.
            body = {"input_ids": PROMPT, "sampling_params": GREEDY, "lora_path": name, **LOGPROBS}
            answer = httpx.post(f"{server.url}/generate", json=body, trust_env=False)
            mixed[name].assert_matches(PROMPT, answer.json())
