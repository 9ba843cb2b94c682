"""The files in `deploy/`, and the server under the limits that they set."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
import yaml

from tests.support.engines import wait_until
from tests.support.outside_tools import run_tool, tool
from tests.support.servers import READY, Caller
from tools.members import ROOT

DEPLOY = ROOT / "deploy"
DOCKERFILES = [DEPLOY / "Dockerfile.cpu", DEPLOY / "Dockerfile.cuda"]

# In mount and user namespaces of its own. The root is read-only but for one folder.
CONFINE = """
set -e
mount --bind "$WRITABLE" "$WRITABLE"
for folder in / "$HOME" "$HF_HUB_CACHE"; do
    [ "$folder" = / ] || mount --bind "$folder" "$folder"
    mount -o remount,bind,ro "$folder"
done
mount -t tmpfs -o size=64k tmpfs /dev/shm
exec unshare --map-user=10001 --map-group=10001 sh -ec '
    [ "$(id -u)" = 10001 ]; [ ! -w "$HOME" ]; [ ! -w "$HF_HUB_CACHE" ]; exec "$@"' - "$@"
"""
UNSHARE = ["unshare", "--map-root-user", "--mount", "sh", "-c", CONFINE, "-"]


def entrypoint(dockerfile):
    return json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile.read_text(), re.MULTILINE)[1])


def write_hub_cache(cache, name, checkpoint):
    folder, commit = cache / f"models--{name.replace('/', '--')}", "a" * 40
    shutil.copytree(checkpoint, folder / "snapshots" / commit)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text(commit)


def test_the_manifest_s_command_needs_no_root_home_or_hub(tmp_path_factory, tiny_llama):
    tmp_path = tmp_path_factory.mktemp("pod")  # Short, since a socket's path must be.
    deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    home, hub, writable = (tmp_path / name for name in ("home", "hub", "w"))
    for folder in (home, writable):
        folder.mkdir()
    write_hub_cache(hub, container["args"][0].removeprefix("--model-path="), tiny_llama)
    variables = {name: os.environ[name] for name in os.environ.keys() & {"PYTHONPYCACHEPREFIX"}}
    variables |= {entry["name"]: entry.get("value", "secret") for entry in container["env"]}
    variables |= {"PATH": os.environ["PATH"], "HOME": home, "HF_HUB_CACHE": hub}
    variables |= {"WRITABLE": writable, "TMPDIR": writable}
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], env=variables).returncode:
        pytest.skip("This system allows no user namespaces.")

    assert entrypoint(DOCKERFILES[0]) == entrypoint(DOCKERFILES[1])
    command = [sys.executable, "-m", *entrypoint(DOCKERFILES[0]), *container["args"]]
    here = ["--host=127.0.0.1", "--port=0", "--device=cpu", f"--cache-dir={writable / 'kernels'}"]
    log = tmp_path / "log"
    with log.open("w") as file:
        server = subprocess.Popen([*UNSHARE, *command, *here], env=variables, cwd="/", stderr=file)
    try:
        wait_until(lambda: READY in log.read_text() or server.poll() is not None, 240)
        assert server.poll() is None, log.read_text()
        with closing(Caller()) as caller:
            caller.open(int(re.search(r"127\.0\.0\.1:(\d+)", log.read_text())[1]))
            probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
            for probe in probes:
                assert caller.http.get(probe["httpGet"]["path"]).status_code == 200
            assert "sglang:num_running_reqs{" in caller.http.get("/metrics").text
            assert caller.post("/generate", text="Hi").status_code == 401
            caller.http.headers["Authorization"] = "Bearer secret"
            chat = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
            answer = caller.call("/v1/chat/completions", **chat, max_tokens=4)
            assert answer["usage"]["completion_tokens"] == 4
        server.terminate()
        assert server.wait(60) == 0
    finally:
        server.kill()
    assert not re.search("Traceback|WARNING|ERROR", log.read_text()), log.read_text()
    assert (writable / "kernels").is_dir()


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_linters_pass_the_files():
    programs = tool("linters")
    run_tool(programs / "hadolint", "--failure-threshold=style", *DOCKERFILES, cwd=ROOT)
    said = run_tool(programs / "kubernetes-validate", "--strict", "kubernetes.yaml", cwd=DEPLOY)
    assert said.count(" passed ") == 2
