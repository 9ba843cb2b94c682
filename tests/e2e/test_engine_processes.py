"""The child process: its life, its death and its sockets."""

import contextlib
import os
import re
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from graftwork.api import ConfigurationError, EngineError
from tests.support.engines import (
    ENDLESS,
    GREEDY,
    PROMPT,
    ROOMY,
    assert_at_rest,
    plain_request,
    small_engine,
    wait_until,
)
from tests.support.processes import is_running
from tools.members import ROOT

CHILD = {"in_process": False, "skip_tokenizer_init": True}


def workers_of(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if "graftwork.worker" in child.cmdline() else []
    return found


@pytest.fixture
def script(tmp_path, tiny_llama):
    """Starts a script that builds an engine at its top level and then runs `body`."""
    with contextlib.ExitStack() as cleanup:

        def start(body):
            options = {"model_path": tiny_llama, "device": "cpu", **CHILD, **ROOMY}
            path = tmp_path / "script.py"
            path.write_text(f"from graftwork import Engine\nengine = Engine(**{options})\n{body}")
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [sys.executable, "-u", path]
            process = subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield start


@pytest.fixture
def new_workers():
    earlier = set(workers_of())
    return lambda: set(workers_of()) - earlier


def test_build_close_rebuild_and_lose_the_child(tiny_llama, new_workers):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        with small_engine(tiny_llama, **CHILD) as engine:
            expected = plain_request(engine)
            (worker,) = new_workers()
            directory = Path(worker.cmdline()[-1])
            assert stat.S_IMODE(directory.stat().st_mode) == 0o700
            assert not worker.net_connections("inet")
            addresses = {socket.laddr for socket in worker.net_connections("unix")} - {""}
            assert {Path(address).parent for address in addresses} == {directory}
            worker.terminate()  # Ignored, so that a parent which got the same signal can drain.
            assert_at_rest(engine)
        engine.shutdown()
        assert not worker.is_running()
        assert not directory.exists()
        assert bystander.poll() is None
        bystander.communicate(b"\n")

    with small_engine(tiny_llama, **CHILD, **ROOMY) as engine:
        assert plain_request(engine) == expected
        stream = engine.generate(None, ENDLESS, PROMPT, stream=True)
        (worker,) = new_workers()
        worker.kill()
        for use in (lambda: list(stream), lambda: plain_request(engine)):
            with pytest.raises(EngineError, match="signal 9"):
                use()
        assert not engine.is_alive


def test_a_failed_start_leaves_no_child(tiny_llama, new_workers):
    with pytest.raises(ConfigurationError, match="limit of 512"):
        small_engine(tiny_llama, context_length=513, **CHILD)
    assert not new_workers()


def test_a_script_needs_no_main_guard_and_survives_ctrl_c_and_a_fork(script, tmp_path):
    process = script(
        f"""
import os, sys
try:
    print("body", "torch" in sys.modules)
    engine.generate(None, {ENDLESS}, {PROMPT})
except KeyboardInterrupt:
    pass
if os.fork() == 0:
    try:
        engine.flush_cache()
    except RuntimeError as error:
        print("fork" in str(error))
    sys.exit()
os.wait()
print(engine.flush_cache().success, len(engine.generate(None, {GREEDY}, {PROMPT})["output_ids"]))
"""
    )
    assert process.stdout.readline() == "body False\n"
    (worker,) = workers_of(process.pid)
    directory = Path(worker.cmdline()[-1])
    busy = worker.cpu_times().user + 0.05
    wait_until(lambda: worker.cpu_times().user > busy)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=120)[0] == "True\nTrue 8\n"
    assert process.returncode == 0
    assert not worker.is_running()
    assert not directory.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_no_orphan(script, number):
    process = script("input()")
    (worker,) = wait_until(lambda: workers_of(process.pid))
    directory = Path(worker.cmdline()[-1])
    wait_until((directory / "loop").exists)
    process.send_signal(number)
    wait_until(lambda: not is_running(worker) and not directory.exists())


def test_a_killed_parent_leaves_no_orphan(script):
    process = script(f"for _ in engine.generate(None, {ENDLESS}, {PROMPT}, stream=True): print()")
    process.stdout.readline()
    (worker,) = workers_of(process.pid)
    process.kill()
    wait_until(lambda: not is_running(worker))


def test_only_custom_logit_processors_are_unpickled():
    unpickling = re.compile(
        r"\b(pickle|dill|cloudpickle|marshal)\.(loads?|Unpickler)\b|from (pickle|dill) import"
        r"|(import|from) multiprocessing|_pyobj\b|(gather_object|_object_list)\(|allow_pickle"
        r"|torch\.load\((?!.*weights_only=True)"
    )
    sources = [p for top in ("core", "server", "plugins") for p in (ROOT / top).rglob("*.py")]
    found = [path for path in sources if unpickling.search(path.read_text("utf-8"))]
    assert found == [ROOT / "core/graftwork/api/processors.py"]
