import errno
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file

from graftwork.api import ConfigurationError, StorageContext
from graftwork.cli import main
from graftwork_cache_hierarchical._files import FileStorage
from tests.support.adapters import Tuned
from tests.support.engines import assert_at_rest, state, wait_until
from tests.support.processes import free_port
from tests.support.reference import Reference
from tests.support.servers import Server, serve_here
from tests.support.tiers import (
    ask,
    close_to,
    flush,
    prompt,
    redis_server,
    settle,
    stored_in,
    tiered_engine,
)

MISS, STORED = (0, 0, 0), (0, 0, 48)


@pytest.fixture(autouse=True)
def _time_to_store_at_shutdown(monkeypatch):
    monkeypatch.setattr("graftwork.assembly.tiering._DRAIN_SECONDS", 60)
    monkeypatch.setattr("graftwork.frontend.hosts.STOP_SECONDS", 60)


@pytest.fixture
def files(tmp_path):
    return stored_in("file", path=str(tmp_path / "kv"))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_pages_outlast_a_restart_and_serve_only_their_own_model(tiny_llama, files):
    with tiered_engine(tiny_llama, **files) as engine:
        expected, _ = ask(engine, prompt(0))
    with tiered_engine(tiny_llama, "deferred", hicache_mem_layout="layer_first", **files) as engine:
        assert ask(engine, prompt(0)) == (close_to(expected), STORED)
    for other in (
        {"kv_cache_dtype": "bf16"},
        {"page_size": 8},
        {"json_model_override_args": {"rms_norm_eps": 0.1}},
    ):
        with tiered_engine(tiny_llama, **files | other) as engine:
            assert ask(engine, prompt(0))[1] == MISS


def test_pages_follow_the_weights_through_updates(tiny_llama, files):
    name = "model.layers.0.self_attn.k_proj.weight"
    weight = load_file(Path(tiny_llama, "model.safetensors"))[name]
    with tiered_engine(tiny_llama, **files) as engine:
        expected, _ = ask(engine, prompt(0))
        settle(engine)
        engine.update_weights_from_tensor([(name, -weight)])
        assert ask(engine, prompt(0))[1] == MISS
        engine.update_weights_from_tensor([(name, weight)])
        assert ask(engine, prompt(0)) == (close_to(expected), STORED)


@pytest.mark.full
def test_an_adapter_and_a_salt_have_pages_of_their_own(tiny_llama, files, tmp_path):
    tuned = Tuned(Reference(tiny_llama), tmp_path / "a", target_modules=["k_proj"])
    with tiered_engine(tiny_llama, lora_paths={"a": tuned.path}, **files) as engine:
        for keywords in ({}, {"lora_path": "a"}, {"cache_salt": "pepper"}):
            expected, found = ask(engine, prompt(0), **keywords)
            assert found == MISS
            flush(engine)
            assert ask(engine, prompt(0), **keywords) == (close_to(expected), STORED)


def test_a_bad_page_is_recomputed_and_mended(tiny_llama, files, tmp_path, caplog):
    with tiered_engine(tiny_llama, **files) as engine:
        expected, _ = ask(engine, prompt(0, 46))
        flush(engine)
        pages = sorted(tmp_path.glob("kv/*/*.kv"))
        another = pages[0].read_bytes()
        for damage in (
            lambda data: data[:-1] + bytes([data[-1] ^ 1]),
            lambda data: data[:50],
            lambda data: data[:8] + b"\2" + data[9:],
            lambda data: another if data != another else b"",
        ):
            for page in pages:
                page.write_bytes(damage(page.read_bytes()))
            assert ask(engine, prompt(0, 46)) == (close_to(expected), MISS)
            flush(engine)
            assert ask(engine, prompt(0, 46)) == (close_to(expected), (0, 0, 44))
            flush(engine)
    [warning] = warnings(caplog)
    assert "checksum" in warning


def test_a_full_disk_costs_one_warning(tiny_llama, files, tmp_path, monkeypatch, caplog):
    class Full:
        def __init__(self, descriptor, mode):
            self._file = open(descriptor, mode)  # noqa: SIM115

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._file.close()

        def write(self, data):
            self._file.write(data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("graftwork_cache_hierarchical._files.open", Full, raising=False)
    with tiered_engine(tiny_llama, **files) as engine:
        expected, _ = ask(engine, prompt(0))
        flush(engine)
        assert ask(engine, prompt(0)) == (close_to(expected), MISS)
    [warning] = warnings(caplog)
    assert "No space left" in warning
    assert not list(tmp_path.glob("kv/*/*"))


@pytest.mark.parametrize("policy", ["wait_complete", "timeout", "best_effort"])
def test_slow_storage_holds_up_no_other_request(tiny_llama, tmp_path, monkeypatch, policy):
    answers, read = threading.Event(), FileStorage.read
    monkeypatch.setattr(FileStorage, "read", lambda *args: answers.wait(120) and read(*args))
    options = stored_in("file", path=str(tmp_path), prefetch_timeout_base=0.05)
    options["hicache_storage_prefetch_policy"] = policy
    with tiered_engine(tiny_llama, **options) as engine, ThreadPoolExecutor() as threads:
        expected, _ = ask(engine, prompt(0))
        flush(engine)
        slow = threads.submit(ask, engine, prompt(0))
        if policy == "wait_complete":
            aborted = threads.submit(engine.generate, input_ids=prompt(0), rid="aborted")
            wait_until(lambda: state(engine)["num_waiting_reqs"] == 2)
            engine.abort_request("aborted")
            assert aborted.result()["meta_info"]["finish_reason"]["type"] == "abort"
            assert ask(engine, prompt(1))[1] == MISS
            assert not slow.done()
            answers.set()
        assert slow.result() == (close_to(expected), STORED if answers.is_set() else MISS)
        answers.set()
        settle(engine)
        assert_at_rest(engine)


def test_servers_share_redis_and_outlive_it(tiny_llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("graftwork_cache_hierarchical._archive.PAUSE_SECONDS", 0)
    monkeypatch.setenv("GRAFTWORK_REDIS_PASSWORD", "sesame")
    server = tmp_path, free_port(), "--requirepass", "sesame"
    with redis_server(*server) as url:
        with tiered_engine(tiny_llama, **stored_in("redis", url=url, timeout_seconds=60)) as first:
            expected, _ = ask(first, prompt(0))
        engine = tiered_engine(tiny_llama, **stored_in("redis", url=url, timeout_seconds=60))
        assert ask(engine, prompt(0)) == (close_to(expected), STORED)
        flush(engine)
    with engine:
        for _ in range(2):
            assert ask(engine, prompt(0)) == (close_to(expected), MISS)
            flush(engine)
        assert ["Redis" in warning for warning in warnings(caplog)] == [True, True]
        with redis_server(*server):
            ask(engine, prompt(0))
            flush(engine)
            assert ask(engine, prompt(0)) == (close_to(expected), STORED)


def test_a_password_in_the_url_is_refused_unshown(tiny_llama):
    with pytest.raises(ConfigurationError, match="GRAFTWORK_REDIS_PASSWORD") as refusal:
        tiered_engine(tiny_llama, **stored_in("redis", url="redis://:sesame@127.0.0.1:1"))
    assert "sesame" not in str(refusal.value)


def test_a_url_with_an_unknown_setting_is_refused(tiny_llama):
    with pytest.raises(ConfigurationError, match=r"redis storage.*colour"):
        tiered_engine(tiny_llama, **stored_in("redis", url="redis://127.0.0.1:1?colour=red"))


@pytest.mark.parametrize("path", ["~no such user/kv", "a\0b", f"{__file__}/kv"], ids=list("~0f"))
def test_a_path_that_cannot_be_used_is_refused(path):
    with pytest.raises(ConfigurationError, match="Give another path"):
        FileStorage(StorageContext(settings={"path": path}))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [("{path", "must be a JSON object"), ('{"prefetch_threshold": -1}', "prefetch_threshold")],
)
def test_a_dry_run_finds_mistakes(tiny_llama, capsys, settings, complaint):
    flags = "--device cpu --port 0 --dry-run --enable-hicache --hicache-storage-backend file"
    extra = ["--hicache-storage-backend-extra-config", settings]
    assert main(["serve", "--model", str(tiny_llama), *flags.split(), *extra]) == 2
    assert complaint in capsys.readouterr().err


def test_both_routes_clear_the_storage(tiny_llama, files, tmp_path):
    routes = ["/clear_hicache_storage_backend", "/hicache/storage-backend/clear"]
    options = {"enable_hicache": True, "max_total_tokens": 256} | files
    with serve_here(tiny_llama, **options) as server:
        for seed, route in enumerate(routes):
            params = {"max_new_tokens": 1}
            server.call("/generate", input_ids=prompt(seed), sampling_params=params)
            wait_until(lambda: not server.state()["num_tier_transfers"])
            assert len(list(tmp_path.glob("kv/*/*"))) == 3
            assert server.post(route).status_code == 200
            assert not list(tmp_path.glob("kv/*/*"))


@pytest.mark.full
def test_replicas_in_processes_share_files_across_a_restart(tiny_llama, tmp_path):
    settings = json.dumps({"path": str(tmp_path / "kv"), "prefetch_threshold": 16})
    flags = "--enable-hicache --hicache-size 0.01 --max-total-tokens 256 --quantization fp8"
    flags += " --enable-metrics"
    flags += " --hicache-storage-backend file --hicache-storage-backend-extra-config"
    body = {"input_ids": prompt(0), "sampling_params": {"temperature": 0, "max_new_tokens": 4}}
    results = []
    for replicas in ("1", "2"):
        (folder := tmp_path / replicas).mkdir()
        with Server(folder, tiny_llama, "--dp-size", replicas, *flags.split(), settings) as server:
            results.append(server.ready().call("/generate", **body))
            wait_until(lambda: len(list(tmp_path.glob("kv/*/*.kv"))) == 3)
            if replicas == "2":
                metrics = server.http.get("/metrics").text
                assert re.search(r'cached_tokens_total{cache_source="storage".*} 48.0', metrics)
                assert server.post("/hicache/storage-backend/clear").status_code == 200
                assert not list(tmp_path.glob("kv/*/*"))
    assert results[0]["output_ids"] == results[1]["output_ids"]
    assert [r["meta_info"]["cached_tokens_details"]["storage"] for r in results] == [0, 48]
