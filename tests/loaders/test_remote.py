"""Checkpoints at a URL."""

import itertools
import json
import logging
import os
import socket
import subprocess
import sys
import traceback
from base64 import b64encode

import pytest

from graftwork.api import ConfigurationError
from graftwork.api.urls import without_credentials
from graftwork.cli import main
from tests.support.engines import small_engine, wait_until
from tests.support.loading import behaviour, outputs, shard
from tests.support.outside_tools import tool
from tests.support.processes import free_port
from tools.members import ROOT

IDS_ONLY = {"skip_tokenizer_init": True}


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return behaviour(tiny_llama)


@pytest.fixture
def url(server, copy):
    return f"{server.url}/model"


def on_ranges(fault):
    return lambda request: fault if request.headers["Range"] else None


def test_a_url_needs_no_flag_and_is_read_in_small_pieces(server, url, expected, monkeypatch):
    monkeypatch.setattr("graftwork_loaders_standard.ranges.PIECE_BYTES", 30_001)
    ranges = []
    server.fault = lambda request: ranges.append(request.headers["Range"])
    assert behaviour(f"{url}/") == expected
    bounds = [map(int, each[6:].split("-")) for each in ranges if each]
    assert max(last + 1 - start for start, last in bounds) == 30_001


def test_a_sharded_state_at_a_url(server, url, tmp_path, expected):
    shard(url, tmp_path / "a state")
    assert behaviour(f"{server.url}/a%20state") == expected


def test_reads_that_fail_are_retried(server, url, expected, caplog):
    faults = itertools.chain(["break", 503, None, None, 429, "stall"], itertools.repeat(None))
    server.fault = lambda request: request.headers["Range"] and next(faults)
    assert behaviour(url, remote_timeout=0.5, **IDS_ONLY)[0] == expected[0]
    assert caplog.text.count("model.safetensors failed, and is retried") >= 4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (on_ranges("break"), r"model\.safetensors can't be read, after 2 retries"),
        (on_ranges("no ranges"), r"model\.safetensors .* ignores Range"),
        (lambda request: 500 if "generation" in request.path else None, "generation.* HTTP 500"),
        (lambda request: 403, r"config\.json .* denied \(HTTP 403\)"),
    ],
)
def test_a_read_that_keeps_failing_is_named(server, url, fault, message):
    server.fault = fault
    with pytest.raises(ConfigurationError, match=f"{url}/{message}"):
        small_engine(url, remote_retries=2, **IDS_ONLY)


def test_a_file_that_is_replaced_while_it_is_read(server, url, copy):
    server.fault = lambda request: request.headers["Range"] and os.utime(copy / "model.safetensors")
    with pytest.raises(ConfigurationError, match="changed while it was read"):
        small_engine(url, **IDS_ONLY)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_bad_small_file_is_named_by_its_url(url, copy, name):
    (copy / name).write_text("{")
    with pytest.raises(ConfigurationError, match=f"{url}/{name} "):
        small_engine(url)


def test_another_loader_or_an_unknown_protocol_is_refused(url):
    with pytest.raises(ConfigurationError, match="only the remote loader"):
        small_engine(url, load_format="safetensors")
    with pytest.raises(ConfigurationError, match="nope://model can't be opened"):
        small_engine("nope://model")


def test_credentials_reach_the_server_and_nothing_else(server, url, expected, caplog, capsys):
    def check(request):
        login = f"Basic {b64encode(b'me:hush/hu@sh').decode()}"
        sound = request.headers["Authorization"] == login and "?sig=hush%2B1" in request.path
        return None if sound else 401

    caplog.set_level(logging.DEBUG)
    server.fault, secret = check, url.replace("//", "//me:hush/hu%40sh@") + "?sig=hush%2B1"
    with small_engine(secret, tokenizer_path=secret, log_level="debug") as engine:
        assert outputs(engine) == expected[0]
        assert engine.model_info.served_model_name == url
        assert engine.update_weights_from_disk(secret)[0]
        shown = [engine.get_server_info(), engine.model_info]
        shown += [engine.update_weights_from_disk(secret.replace("/model", "/absent"))]
    for server.fault in (lambda request: 500, on_ranges("break")):
        with pytest.raises(ConfigurationError, match=url) as failure:
            small_engine(secret, remote_retries=1)
        shown += traceback.format_exception(failure.value)
    assert main(["serve", "--model", secret, "--load-format=pt", "--port=0", "--dry-run"]) == 2
    assert "hush" not in str([shown, caplog.text, capsys.readouterr()])


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://KEY:a/b+c?d@bucket/model", "s3://bucket/model"),
        ("https://token@host/model?next=a@b", "https://host/model"),
        ("https://me@mail.example:p@ss@host:8/model@v2", "https://host:8/model@v2"),
        ("http://host:8000/model@v2", "http://host:8000/model@v2"),
        ("http://[::1]:8000/model@v2", "http://[::1]:8000/model@v2"),
        ("models/a:b@c?", "models/a:b@c?"),
    ],
)
def test_what_counts_as_credentials(given, shown):
    assert without_credentials(given) == shown


ON_S3 = """
import json, sys
sys.path.append(sys.argv[1])
import s3fs
from tests.support.loading import behaviour

bucket = s3fs.S3FileSystem(key="KEY", secret="any")
bucket.mkdir("bucket")
bucket.put(sys.argv[2], "bucket/model", recursive=True)
print(json.dumps(behaviour("s3://KEY:hush/hush@bucket/model")))
bucket.rm("bucket/model/model.safetensors")
try:
    behaviour("s3://KEY:hush/hush@bucket/model")
except Exception as error:
    print(error)
"""


@pytest.mark.full
@pytest.mark.timeout(900)
def test_from_an_s3_server(tiny_llama, expected):
    programs = tool("s3")
    port = free_port()
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "*",
    }

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    [libraries] = programs.parent.glob("lib/*/site-packages")
    command = [programs / "moto_server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as moto:
        try:
            wait_until(listens, 120)
            script = [sys.executable, "-c", ON_S3, libraries, tiny_llama]
            printed = subprocess.check_output(script, env=environment, text=True, cwd=ROOT)
        finally:
            moto.kill()
    loaded, refusal = printed.splitlines()
    assert loaded == json.dumps(expected)
    assert refusal.startswith("s3://bucket/model has no model.safetensors")
