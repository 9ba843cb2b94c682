import json
import sys
from pathlib import Path

import pytest

from graftwork.api import PlatformProvider, Provider, hookimpl
from graftwork_commands_doctor import command, machine
from graftwork_hardware_cpu.platform import CpuPlatform

PLUGIN = ["--plugins", "tests.commands.test_doctor"]


class Forgetful(CpuPlatform):
    def upload(self, array, into=None):
        return super().upload(array * 0 if array.shape == (4, 3) else array, into)


def _no_driver(context):
    raise OSError("libacme.so is missing")


@hookimpl
def graftwork_platforms():
    prefers = {"attention": ["torch_native"], "kernels": ["acme", "torch"], "sampler": ["torch"]}
    prefers["prefill_attention"] = ["absent", "torch_native"]
    for name, target in (("forgetful", Forgetful), ("driverless", _no_driver)):
        yield PlatformProvider(name, target, accelerator=False, prefers=prefers)


@hookimpl
def graftwork_kernels():
    yield Provider("acme", "acme:Kernels", check=lambda: "there is no C compiler")


@pytest.fixture
def doctor(graftwork, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(Path(__file__).parents[2])  # Where child processes find the plugin.

    def run(*flags):
        outcome = graftwork("doctor", "--json", *flags)
        return outcome.status, json.loads(outcome.out)

    return run


def plug_in(root, slot, vendor, code):
    folder = root / "sys/bus/pci/devices" / slot
    folder.mkdir(parents=True)
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "class").write_text(f"{code}\n")


def test_the_report_names_versions_the_device_and_the_choices(graftwork):
    outcome = graftwork("doctor", "--device", "cpu")
    lines = [" ".join(line.split()) for line in outcome.out.splitlines()]
    expected = [f"python {sys.version.split()[0]}", "devices cpu", "platform cpu named by --device"]
    assert (outcome.status, [line for line in expected if line not in lines]) == (0, [])


def test_providers_that_were_passed_over_come_with_the_reason(doctor):
    status, report = doctor("--device", "forgetful", *PLUGIN)
    choices = {each["role"]: (each["name"], each["why"]) for each in report["choices"]}
    assert status == 0
    assert choices["kernels"] == ("torch", "the best usable (acme: there is no C compiler)")
    assert choices["decode_attention"] == ("torch_native", "first choice")
    assert report["advice"] == [
        "forgetful prefers absent (attention), but its package is not installed.",
        "forgetful prefers acme (kernels), but there is no C compiler.",
    ]


def test_a_gpu_without_its_extra_or_its_torch_gets_advice(doctor, tmp_path, monkeypatch):
    plug_in(tmp_path, "0000:01:00.0", "0x10de", "0x030200")
    plug_in(tmp_path, "0000:02:00.0", "0x10de", "0x030200")
    plug_in(tmp_path, "0000:02:00.1", "0x10de", "0x040300")  # Its sound.
    plug_in(tmp_path, "0000:03:00.0", "0x19e5", "0x030000")  # A server's console.
    plug_in(tmp_path, "0000:04:00.0", "0x1da3", "0x120000")
    monkeypatch.setattr(machine, "torch_build", lambda: "CPU")
    monkeypatch.setattr("graftwork_hardware_accelerator.detection.ROOT", tmp_path)
    _, report = doctor("--device", "cpu", "--disable-plugins", "graftwork-hardware-cuda")
    assert report["hardware"][1:] == ["2 x NVIDIA GPU", "1 x Gaudi accelerator"]
    extra, build, gaudi, *_ = report["advice"]
    assert 'pip install ".[cuda]"' in extra
    assert "torch built for CUDA. This one is for CPU" in build
    assert "because no Gaudi accelerator (/dev/accel) was found" in gaudi


@pytest.mark.parametrize(
    ("device", "problem"), [("driverless", "libacme.so is missing"), ("tpu", "no platform named")]
)
def test_a_platform_that_cannot_start_is_a_problem(doctor, device, problem):
    status, report = doctor("--device", device, *PLUGIN)
    assert (status, report["running"]) == (1, None)
    assert problem in report["problems"][0]


def test_mistakes_in_a_check_name_the_way_out(graftwork, monkeypatch):
    assert "Add --check" in graftwork("doctor", "--only", "kernels").err
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    outcome = graftwork("doctor", "--check")
    assert (outcome.status, "pip install pytest" in outcome.err) == (2, True)


@pytest.mark.full
def test_a_check_finds_a_faulty_platform_and_passes_the_rest(doctor):
    status, report = doctor("--device=forgetful", *PLUGIN, "--check", "--only", "platform", "lora")
    platform, lora = report["checks"]
    assert (status, lora["failures"], lora["passed"], lora["log"]) == (1, [], 5, None)
    assert platform["passed"] > 20
    assert [each.split(":")[0] for each in platform["failures"]] == ["test_strided_data_is_copied"]
    assert "AssertionError" in Path(platform["log"]).read_text()


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_cpu_passes_its_check(doctor, graftwork):
    status, report = doctor("--device=cpu", "--check")
    assert (status, [each["failures"] for each in report["checks"] if each["failures"]]) == (0, [])
    assert {each["kind"] for each in report["checks"]} >= {"kernels", "attention", "sampler"}
    assert "kernels:torch" in graftwork("doctor", "--device=cpu", "--check", "--only=kernel").err
