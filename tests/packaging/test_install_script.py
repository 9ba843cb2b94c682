"""What `make` asks of pip on each kind of machine."""

import sys

import pytest

from tools import install as script


class Pip:
    """Records its calls. `has_cpu_build` says where torch's CPU build can be had."""

    def __init__(self, has_cpu_build=lambda call: True):
        self.calls = []
        self.has_cpu_build = has_cpu_build

    def __call__(self, arguments):
        call = " ".join(arguments)
        self.calls.append(call)
        return "+cpu" not in call or self.has_cpu_build(call)


def calls_for(purpose, *, gpu=False, system="linux", **pip_options):
    pip = Pip(**pip_options)
    assert script.install(purpose, gpu=gpu, system=system, pip=pip)
    return pip.calls


@pytest.mark.parametrize("purpose", ["serve", "dev"])
def test_the_cpu_build_comes_first_and_is_pinned_from_then_on(purpose):
    first, *rest = calls_for(purpose)
    assert first.startswith("--no-deps torch==")
    assert first.endswith("+cpu")
    assert all(call.startswith("-c constraints.txt") for call in rest)


def test_only_torch_comes_from_the_fallback_index():
    calls = calls_for("serve", has_cpu_build=lambda call: script.TORCH_CPU_INDEX in call)
    with_index = [call for call in calls if script.TORCH_CPU_INDEX in call]
    assert with_index == [f"{calls[0]} --index-url {script.TORCH_CPU_INDEX}"]
    assert calls[-1].startswith("-c constraints.txt")


def test_without_any_cpu_build_the_default_one_is_announced(capsys):
    calls = calls_for("dev", has_cpu_build=lambda call: False)
    assert "--no-build-isolation -r requirements-dev.txt" in calls
    assert "no CPU build of torch. Taking the default" in capsys.readouterr().out


def test_macos_takes_the_ordinary_build():
    calls = calls_for("serve", system="darwin")
    assert "torch==" in calls[0]
    assert not any("+cpu" in call for call in calls)


def test_only_a_gpu_brings_the_cuda_plugins():
    assert "triton" not in calls_for("serve")[-1]
    calls = calls_for("serve", gpu=True)
    assert "plugins/hardware/cuda" in calls[-1]
    assert not any("+cpu" in call or "constraints" in call for call in calls)


@pytest.mark.parametrize(
    ("program", "found"),
    [("echo 'GPU 0: Card'", True), ("echo 'No devices found.'", False), ("exit 9", False)],
)
def test_a_gpu_counts_only_if_the_driver_lists_it(tmp_path, monkeypatch, program, found):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not script.has_nvidia_gpu()
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{program}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert script.has_nvidia_gpu() == found


def test_an_install_is_repeated_only_when_it_failed_or_is_out_of_date(tmp_path, monkeypatch):
    constraints = tmp_path / "constraints.txt"
    constraints.write_text("torch==1\n")
    monkeypatch.setattr(script, "VENV", tmp_path)
    monkeypatch.setattr(script, "CONSTRAINTS", constraints)
    monkeypatch.setattr(script, "create_venv", lambda: True)

    def installs(purpose, succeeding=True):
        calls = []
        monkeypatch.setattr(script, "install", lambda p, **_: calls.append(p) or succeeding)
        monkeypatch.setattr(sys, "argv", ["install", purpose])
        script.main()
        return calls == [purpose]

    with pytest.raises(SystemExit, match="failed"):
        installs("serve", succeeding=False)
    purposes = ["serve", "serve", "dev", "dev", "serve"]
    assert [installs(purpose) for purpose in purposes] == [True, False, True, False, False]
    constraints.write_text("torch==2\n")
    assert installs("dev")
