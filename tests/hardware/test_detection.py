"""Each vendor's platform says why it can't be used, from made-up `/dev` and `/sys` trees."""

import os
from importlib import import_module
from types import SimpleNamespace

import pytest

from graftwork.cli import main
from graftwork_hardware_accelerator import detection

# Its device file, that device's place and vendor in /sys, and its software's file and mention.
MACHINES = {
    "rocm": ("kfd", None, "torch/lib/libtorch_hip.so", "not a ROCm build"),
    "npu": ("davinci3", None, "torch_npu/__init__.py", "torch-npu"),
    "xpu": ("dri/renderD128", ("drm", "0x8086"), "torch/lib/libtorch_xpu.so", "not an XPU build"),
    "hpu": ("accel/accel0", ("accel", "0x1da3"), "habana_frameworks/__init__.py", "bridge"),
}


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def check(vendor):
    [record] = import_module(f"graftwork_hardware_{vendor}").graftwork_platforms()
    return record.check()


@pytest.fixture
def root(tmp_path, monkeypatch):
    def find_spec(name):
        origin = tmp_path / "site" / name / "__init__.py"
        return SimpleNamespace(origin=origin) if origin.exists() else None

    write(tmp_path / "site/torch/__init__.py")
    write(tmp_path / "site/torch/lib/libtorch_cuda.so")
    monkeypatch.setattr(detection, "ROOT", tmp_path)
    for module in ("accelerator.detection", "npu", "hpu"):
        monkeypatch.setattr(f"graftwork_hardware_{module}.find_spec", find_spec)
    for variable in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
        monkeypatch.delenv(variable)
    return tmp_path


@pytest.mark.parametrize("vendor", MACHINES)
def test_each_missing_part_is_named_in_turn(root, vendor, monkeypatch):
    file, on_bus, software, mention = MACHINES[vendor]
    write(root / "dev/davinci_manager")
    assert "was found" in check(vendor)
    write(root / "dev" / file)
    if on_bus:
        identity = root / "sys/class" / on_bus[0] / file.split("/")[1] / "device/vendor"
        write(identity, "0x1002\n")
        assert "was found" in check(vendor)
        write(identity, f"{on_bus[1]}\n")
    assert mention in check(vendor)
    write(root / "site" / software)
    assert [other for other in MACHINES if check(other) is None] == [vendor]
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert f"may not open {root / 'dev' / file}" in check(vendor)


@pytest.mark.parametrize(
    ("vendor", "variable"), [("rocm", "HIP_VISIBLE_DEVICES"), ("npu", "ASCEND_RT_VISIBLE_DEVICES")]
)
def test_hidden_devices_are_named_as_the_reason(root, vendor, variable, monkeypatch):
    monkeypatch.setenv(variable, "")
    assert variable in check(vendor)


def test_the_listing_says_what_has_not_run_on_hardware(capsys):
    assert main(["plugins"]) == 0
    lines = capsys.readouterr().out.splitlines()
    marked = {line.split()[0] for line in lines if line.endswith("not yet run on hardware")}
    assert marked == {*MACHINES, "ascend"}
