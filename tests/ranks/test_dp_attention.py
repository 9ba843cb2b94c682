"""Two replicas of one rank each, which hold half the experts. The last test kills one."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from graftwork.api import RequestError
from tests.support.adapters import Tuned, check_mixed
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import ENDLESS, GREEDY, PROMPT, ROOMY, small_engine, wait_until
from tests.support.parity import branching_prompts, check_greedy
from tests.support.processes import descendants, free_port
from tests.support.ranks import Partners, check_killing
from tests.support.reference import Reference
from tests.support.variants import FAMILIES


@pytest.fixture(scope="module")
def reference(variant):
    return Reference(variant("qwen3_moe"))


@pytest.fixture(scope="module")
def started(variant):
    before = descendants()
    with small_engine(
        variant("qwen3_moe"),
        in_process=False,
        tp_size=2,
        dp_size=2,
        enable_dp_attention=True,
        moe_a2a_backend="all_to_all",
        dtype="float32",
        skip_tokenizer_init=True,
        chunked_prefill_size=32,
        enable_lora=True,
        enable_memory_saver=True,
        enable_weights_cpu_backup=True,
        **ROOMY,
    ) as engine:
        yield engine, descendants() - before


@pytest.fixture
def engine(started):
    return started[0]


def test_it_takes_no_more_ranks_than_tp_size(started):
    engine, processes = started
    assert len(processes) == 3  # With the dispatcher.
    info = engine.get_server_info()
    assert (info["ep_size"], len(info["internal_states"])) == (2, 2)


class TestOnOneStage(Partners):
    pass


@pytest.mark.skipif(not psutil.LINUX, reason="elsewhere, the counts take in every thread")
def test_idle_replicas_sleep(started):
    """A loop that spins or polls never passes, and a slow machine only makes the wait longer."""
    engine, processes = started
    engine.generate(None, GREEDY, PROMPT)
    replicas = [process for process in processes if process.ppid() != os.getpid()]
    assert len(replicas) == 2

    def wake_ups():
        return [sum(replica.num_ctx_switches()) for replica in replicas]

    def none_stirs():
        before = wake_ups()
        time.sleep(0.25)
        asleep = all(process.status() == psutil.STATUS_SLEEPING for process in processes)
        return asleep and wake_ups() == before

    wait_until(none_stirs)


def test_ranks_listen_on_loopback_alone(started):
    assert {one.laddr.ip for process in started[1] for one in process.net_connections()} == {
        "127.0.0.1"
    }


@pytest.mark.full
def test_adapters(engine, reference, tmp_path):
    tuned = Tuned(reference, tmp_path, r=4, target_modules=["q_proj", "o_proj"])
    assert engine.load_lora_adapter("tuned", tuned.path).success
    check_mixed(engine, {None: reference, "tuned": tuned}, branching_prompts()[:2], 3)
    assert engine.unload_lora_adapter("tuned").success


def test_no_memory_is_released_while_the_other_replica_has_requests(engine, reference):
    running = engine.generate(None, ENDLESS, PROMPT, stream=True, routed_dp_rank=1)
    next(running)
    with pytest.raises(RequestError, match=r"^Memory can't be released while requests run"):
        engine.release_memory_occupation()
    next(running)
    running.close()
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    check_greedy(engine, reference, [PROMPT] * 2, 3)


@pytest.mark.full
def test_experts_change_only_once_no_replica_uses_them(engine, reference, tmp_path):
    other = write_checkpoint(tmp_path, "qwen3_moe", False, seed=1, **FAMILIES["qwen3_moe"])
    long = GREEDY | {"max_new_tokens": 60}
    stream = engine.generate(None, long, PROMPT, stream=True, return_logprob=True, routed_dp_rank=0)
    next(stream)
    with ThreadPoolExecutor(1) as thread:
        update = thread.submit(engine.update_weights_from_disk, other)
        *_, result = stream
        assert update.result()[0]
    reference.assert_matches(PROMPT, result)
    check_greedy(engine, Reference(other), [PROMPT] * 2, 3)


@pytest.mark.full
def test_a_trainer_broadcasts_while_a_replica_is_busy(engine, variant, reference):
    file, port = Path(variant("qwen3_moe"), "model.safetensors"), free_port()
    names, tensors = zip(*sorted(load_file(file).items()), strict=True)
    script = Path(__file__).parents[1] / "support/trainer.py"
    command = [sys.executable, "-P", script, str(port), "gloo", "3"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as trainer:
        try:
            assert engine.init_weights_update_group("127.0.0.1", port, 1, 3, backend="gloo")[0]
            print(file, file=trainer.stdin, flush=True)
            stream = engine.generate(None, GREEDY | {"max_new_tokens": 60}, PROMPT, stream=True)
            next(stream)
            described = [t.dtype for t in tensors], [t.shape for t in tensors]
            assert engine.update_weights_from_distributed(names, *described)[0]
            assert engine.destroy_weights_update_group()[0]
        finally:
            trainer.kill()
    check_greedy(engine, reference, [PROMPT] * 2, 3)


def test_killing_one_replica_ends_its_partner_and_leaves_no_process(started):
    engine, processes = started
    doomed = engine.generate(None, ENDLESS, PROMPT, stream=True, routed_dp_rank=0)
    next(doomed)
    [idle] = [process for process in processes if process.cmdline()[-1] == "1"]
    check_killing(idle, [doomed], processes)
