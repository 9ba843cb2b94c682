"""What the tests of the hierarchical cache share."""

import itertools
import random
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from graftwork import Engine
from tests.support.engines import platform_keywords, state, wait_until

SMALL = {
    "skip_tokenizer_init": True,
    "enable_hierarchical_cache": True,
    "log_level": "warning",
    "page_size": 4,
    "max_total_tokens": 64,
    "hicache_ratio": 8,
    "chunked_prefill_size": 24,
    "max_running_requests": 4,
}
"""The device has room for one `prompt`, of which 48 tokens can be reused."""
_unused_seeds = itertools.count(1000)


def prompt(seed, length=50):
    return random.Random(seed).choices(range(3, 200), k=length)


def tiered_engine(path, platform="cpu", **options):
    return Engine(model_path=str(path), **SMALL | platform_keywords(platform) | options)


def stored_in(backend, **settings):
    return {
        "hicache_storage_backend": backend,
        "hicache_storage_backend_extra_config": {"prefetch_threshold": 0} | settings,
        "hicache_storage_prefetch_policy": "wait_complete",
    }


def settle(engine):
    wait_until(lambda: not state(engine)["num_tier_transfers"])


def ask(engine, ids, **keywords):
    """The logprobs of three tokens, and the tokens found on the device, the host and storage."""
    params = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
    result = engine.generate(input_ids=ids, sampling_params=params, return_logprob=True, **keywords)
    meta = result["meta_info"]
    found = tuple(meta["cached_tokens_details"][tier] for tier in ("device", "host", "storage"))
    assert sum(found) == meta["cached_tokens"]
    return [entry[0] for entry in meta["output_token_logprobs"]], found


def close_to(logprobs):
    return pytest.approx(logprobs, abs=1e-4)


def evict_all(engine):
    ask(engine, prompt(next(_unused_seeds), 61))


def flush(engine):
    """Leaves only what is in storage."""
    settle(engine)
    assert engine.flush_cache().success


@contextmanager
def redis_server(folder, port, *flags):
    if not (program := shutil.which("redis-server")):
        pytest.skip("redis-server is not installed.")
    log = folder / "redis.log"
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", *flags]
    with log.open("w") as out, subprocess.Popen(command, cwd=folder, stdout=out) as process:
        try:
            wait_until(lambda: "Ready to accept" in log.read_text())
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()
