from types import SimpleNamespace

import psutil
import pytest
import torch

from graftwork.api import ConfigurationError, PlatformContext
from graftwork_hardware_cpu.platform import CpuPlatform
from graftwork_hardware_host import limits
from graftwork_hardware_host.limits import Memory

GIB = 2**30
MACHINE = Memory(total=64 * GIB, available=40 * GIB)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Measures the machine above, with these files in its root directory."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: MACHINE)

    def measure(files):
        for name, contents in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{contents}\n")
        return limits.memory(tmp_path)

    return measure


def test_without_cgroups_the_machine_is_the_limit(measure):
    assert measure({}) == MACHINE


def test_an_ancestors_limit_applies_and_file_cache_is_available(measure):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/app/memory.current": GIB,
        "sys/fs/cgroup/pod/memory.max": 8 * GIB,
        "sys/fs/cgroup/pod/memory.current": 5 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 7\ninactive_file {2 * GIB}",
    }
    assert measure(files) == Memory(8 * GIB, 5 * GIB)


@pytest.mark.parametrize(
    ("limit", "expected"), [(4 * GIB, Memory(4 * GIB, 3 * GIB)), (2**63 - 4096, MACHINE)]
)
def test_a_version_1_container_sees_its_group_as_the_root(measure, limit, expected):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a:b\n4:memory:/docker/a:b\n0::/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": limit,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
    }
    assert measure(files) == expected


@pytest.fixture
def budget(monkeypatch):
    """The KV budget on the machine above, for a process that holds 2 GiB."""
    monkeypatch.setattr(limits, "memory", lambda: MACHINE)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=2 * GIB))
    return lambda share: CpuPlatform(PlatformContext(memory_fraction=share)).kv_budget(pytest.fail)


@pytest.mark.parametrize(("fraction", "gib"), [(None, 10), (0.5, 30), (1.0, 40)])
def test_kv_budget(budget, fraction, gib):
    assert budget(fraction) == gib * GIB


def test_a_fraction_that_the_weights_exceed_is_refused(budget):
    with pytest.raises(ConfigurationError, match=r"mem_fraction_static=0\.01 allows 0\.64 GiB"):
        budget(0.01)


@pytest.mark.parametrize(
    ("feature", "onednn", "stored", "expected"),
    [
        ("avx512_bf16", True, torch.bfloat16, torch.bfloat16),
        ("amx_bf16", True, torch.bfloat16, torch.bfloat16),
        ("bf16", True, torch.bfloat16, torch.bfloat16),
        ("bf16", False, torch.bfloat16, torch.float32),
        ("avx512_f", True, torch.bfloat16, torch.float32),
        ("amx_bf16", True, torch.float16, torch.float32),
        ("amx_bf16", True, None, torch.float32),
    ],
)
def test_bfloat16_needs_instructions_and_a_checkpoint_for_it(
    monkeypatch, feature, onednn, stored, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True}, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: onednn)
    assert CpuPlatform(PlatformContext()).choose_dtype(stored) == expected


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/docker/a",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 200000,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            },
            2,
        ),
    ],
)
def test_cores_follow_the_affinity_and_the_quota(measure, tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    measure(files)
    assert limits.cores(tmp_path) == cores


@pytest.mark.parametrize(("variable", "expected"), [(None, 3), ("16", 16)])
def test_threads_fit_the_container_unless_the_user_sets_them(monkeypatch, variable, expected):
    threads = []
    monkeypatch.setattr(limits, "cores", lambda: 3)
    monkeypatch.setattr("torch.get_num_threads", lambda: 16)
    monkeypatch.setattr("torch.set_num_threads", threads.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with CpuPlatform(PlatformContext()).activate():
        assert threads == [expected]
    assert threads == [expected, 16]
