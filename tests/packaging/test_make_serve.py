"""`make serve` in a fresh copy of the repository."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import openai
import psutil
import pytest

from tests.support.environments import BUILD_TOOLS, Environment, snapshot, user_environment
from tests.support.processes import free_port
from tools.members import installed_with

IDLE_BYTES = 2.5e9


@contextmanager
def make_serve(clone, port):
    command = ["make", "serve", f"ARGS=--device cpu --port {port}"]
    with subprocess.Popen(command, cwd=clone, env=user_environment(), process_group=0) as make:
        try:
            yield make
        finally:
            with suppress(ProcessLookupError):
                os.killpg(make.pid, signal.SIGKILL)


def wait_for_models(client, make):
    while make.poll() is None:
        with suppress(openai.APIConnectionError, openai.InternalServerError):
            return [model.id for model in client.models.list()]
        time.sleep(1)
    pytest.fail(f"make serve ended with status {make.returncode}")


@pytest.mark.full
@pytest.mark.timeout(900)
def test_make_serve_installs_answers_idles_small_and_stops(tmp_path, smollm):
    clone, port = snapshot(tmp_path / "clone"), free_port()
    Environment(clone, installed_with("cuda"), BUILD_TOOLS)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with client, make_serve(clone, port) as make:
        assert wait_for_models(client, make) == [smollm]
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(
            model=smollm, messages=question, temperature=0, max_tokens=16
        )
        assert "Paris" in reply.choices[0].message.content

        processes = psutil.Process(make.pid).children(recursive=True)
        assert sum(process.memory_info().rss for process in processes) < IDLE_BYTES

        os.killpg(make.pid, signal.SIGINT)
        make.wait(30)
        assert psutil.wait_procs(processes, timeout=30)[1] == []
