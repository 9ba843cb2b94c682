import pytest
import torch

from graftwork.api import ConfigurationError, PlatformContext
from graftwork.registry.settings import ReplicaOptions
from graftwork_hardware_cpu.platform import CpuPlatform
from graftwork_hardware_cuda.platform import CudaPlatform
from graftwork_hardware_host import limits


def test_replicas_share_out_a_cpu(monkeypatch):
    threads = []
    monkeypatch.setattr(limits, "memory", lambda: limits.Memory(2**36, 2**35))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    alone = CpuPlatform(PlatformContext())
    shared = CpuPlatform(PlatformContext(device_index=1, all_device_indices=range(4)))
    monkeypatch.setattr(limits, "cores", lambda: 16)
    with shared.activate():
        assert threads == [4]
    assert shared.kv_budget(pytest.fail) * 4 == alone.kv_budget(pytest.fail)


def test_too_few_gpus_are_refused_with_the_counts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    indices = ReplicaOptions(dp_size=3, base_gpu_id=1, gpu_id_step=2).device_indices
    with pytest.raises(ConfigurationError, match=r"GPU 1, 3, 5, .* 6 visible GPUs, .* sees 4\."):
        CudaPlatform(PlatformContext(device_index=1, all_device_indices=indices))
