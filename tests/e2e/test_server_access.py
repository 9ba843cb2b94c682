"""Keys, and routes from a plugin."""

import re

import openai
import pytest

from graftwork.cli import main
from graftwork_server.api import RoutesContext, ServerOptions, Service
from graftwork_server.openai.routes import OpenAIRoutes
from graftwork_server.routes.native import NativeRoutes
from tests.support.engines import wait_until
from tests.support.servers import Server

PLUGIN = "tests.support.routes_plugin"
USER, ADMIN = "user-sesame", "admin-sesame"
OPEN = {"/health", "/health_generate", "/ready"}
SHARED = {"/abort_request", "/flush_cache", "/profile"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6, "logit_bias": {97: 99}}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def our_routes():
    context = RoutesContext(service=Service(ServerOptions()))
    return [
        (method, route.path)
        for provider in (NativeRoutes, OpenAIRoutes)
        for router in provider(context).routers()
        for route in router.routes
        for method in route.methods
    ]


def admin_routes():
    pattern = r"update|memory|_profile|_generation"
    return [(method, path) for method, path in our_routes() if re.search(pattern, path)]


@pytest.fixture(scope="module")
def locked(tmp_path_factory, served_model):
    folder = tmp_path_factory.mktemp("locked")
    config = f"admin_api_key: {ADMIN}\r\nplugins: [{PLUGIN}]\r\nenable-dialect: yes\r\ntp: 1\r\n"
    (folder / "server.yaml").write_bytes(config.encode("utf-8-sig"))
    flags = f"--api-key {USER} --routes named --stamp inked --in-process --log-level debug"
    flags += " --max-total-tokens 2000 --allowed-origins http://ui.test --return-token-ids"
    flags += " --sampling-defaults openai --skip-server-warmup"
    flags += " --uvicorn-access-log-exclude-prefixes /health /ready"
    with Server(folder, served_model, *flags.split(), "--config", folder / "server.yaml") as server:
        yield server.ready()
    assert "sesame" not in server.log


@pytest.mark.parametrize("key", [None, "wrong", USER[:-1], USER + "x"])
def test_every_route_but_the_probes_needs_a_key(locked, key):
    others = [("POST", "/dialect"), ("POST", "/dialect/count"), ("GET", "/named"), ("GET", "/no")]
    for method, path in our_routes() + others:
        response = locked.http.request(method, path, headers=bearer(key) if key else {})
        if path not in OPEN:
            assert (response.status_code, response.json()) == (401, {"error": "Unauthorized"}), path
        else:
            assert response.status_code == 200
    assert locked.http.get("/dialect/open").json() == "hello"


def test_the_api_key_does_not_open_what_the_admin_key_guards(locked):
    assert len(admin_routes()) == 17
    for method, path in admin_routes() + [r for r in our_routes() if r[1] in SHARED]:
        assert locked.http.request(method, path, headers=bearer(USER)).status_code == 401, path
    for path in ("/flush_cache", "/v1/models"):
        assert locked.http.get(path, headers=bearer(ADMIN)).status_code == 200


def test_without_an_admin_key_its_routes_are_off(server):
    for method, path in admin_routes():
        response = server.http.request(method, path, headers=bearer(ADMIN))
        assert (response.status_code, response.json()["code"]) == (403, 403), path
        assert "--admin-api-key" in response.text
    assert server.http.post("/flush_cache").text.startswith("Cache flushed.")


def test_clients_send_the_key_in_their_own_ways(locked):
    with pytest.raises(openai.AuthenticationError):
        locked.openai.models.list()
    assert locked.openai.with_options(api_key=USER).models.list().data
    for headers in ({"x-api-key": USER}, {"authorization": f"bearer {USER}"}):
        assert locked.http.get("/named", headers=headers).json() == "here"


def test_keys_are_hidden(locked):
    response = locked.http.get("/server_info", headers=bearer(USER))
    assert response.json()["api_key"] == response.json()["admin_api_key"] == "<hidden>"
    assert "sesame" not in response.text + repr(ServerOptions(api_key=USER))


def test_the_access_log_leaves_out_the_probes(locked):
    locked.http.get("/health")
    locked.http.get("/after_health")
    wait_until(lambda: "GET /after_health" in locked.log)
    assert "GET /health" not in locked.log


def test_http_has_a_log_level_of_its_own(server):
    server.state()
    server.state()
    assert "GET /server_info" not in server.log


def test_only_the_allowed_origins_may_call_from_a_browser(locked):
    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return locked.http.options("/generate", headers=headers).status_code

    assert (preflight("http://ui.test"), preflight("http://other.test")) == (200, 400)


def test_the_servers_defaults_for_token_ids_and_sampling(locked):
    def choice(**fields):
        body = CHAT | {"logit_bias": None, "ignore_eos": True} | fields
        response = locked.http.post("/v1/chat/completions", json=body, headers=bearer(USER))
        return response.json()["choices"][0]

    # The checkpoint's top_k=1 would make these equal.
    assert choice(seed=1)["token_ids"] != choice(seed=2)["token_ids"]
    assert "token_ids" not in choice(return_token_ids=False)


def test_a_plugin_serves_another_dialect_of_chat(locked):
    def post(path, **fields):
        return locked.http.post(path, json=CHAT | fields, headers={"x-api-key": USER})

    ours = post("/v1/chat/completions")
    assert ours.headers["x-stamp"] == "inked"
    assert post("/dialect").json() == ours.json()["choices"][0]["message"]["content"] == "aaaaaa"
    assert post("/dialect/count").json() == ours.json()["usage"]["prompt_tokens"]
    streamed = post("/dialect", stream=True).text
    assert "".join(re.findall(r'event: text\ndata: "(.*)"', streamed)) == "aaaaaa"
    assert streamed.endswith("event: end\n\n")
    assert "top_p" in post("/dialect", top_p=7).json()["oops"]
    assert "max_tokens" in post("/dialect", max_tokens="many").json()["oops"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--routes", "rival"], "'openai' and 'rival' both serve GET /v1/models"),
        (["--routes", "absent"], "no set of routes named 'absent'"),
        (["--disable-routes", "absent"], "The default sets are"),
        (["--api-key", ""], "api_key is empty"),
        (["--admin-api-key", "sesame\n"], "admin_api_key is empty, or has control"),
    ],
)
def test_what_stops_a_server_before_the_model_is_read(capsys, flags, message):
    assert main(["serve", "--model", "/absent", "--port", "0", "--plugins", PLUGIN, *flags]) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "sesame" not in printed


def test_routes_that_nobody_asked_for_stay_off(tiny_llama, caplog):
    line = (
        f"serve --model {tiny_llama} --device cpu --port 0 --plugins {PLUGIN} --dry-run --stamp x"
    )
    assert main(line.split()) == 0  # The rival's route would clash.
    assert "stamp has no effect" in caplog.text
    assert main([*line.split(), "--routes", "rival", "--disable-routes", "openai"]) == 0
