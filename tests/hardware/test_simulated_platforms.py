"""The vendors' platforms, and the code that they share, over a simulated device."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from graftwork import Engine
from graftwork.api import ConfigurationError
from graftwork.testing import attention, hardware
from tests.hardware.exercise import SPEC, build, build_ascend, exercise
from tests.hardware.simulated import FREE, GIB, HELD, PEAK, TOTAL, VENDORS, Simulated
from tests.support.parity import branching_prompts, check_greedy
from tests.support.reference import Reference

pytestmark = pytest.mark.usefixtures("device")
PLUGINS = [Simulated()]


class TestCuda(hardware.PlatformContract):
    plugins, provider = PLUGINS, "simulated_cuda"


@pytest.mark.full
class TestRocm(hardware.PlatformContract):
    plugins, provider = PLUGINS, "simulated_rocm"


@pytest.mark.full
class TestNpu(hardware.PlatformContract):
    plugins, provider = PLUGINS, "simulated_npu"


@pytest.mark.full
class TestXpu(hardware.PlatformContract):
    plugins, provider = PLUGINS, "simulated_xpu"


@pytest.mark.full
class TestHpu(hardware.PlatformContract):
    plugins, provider = PLUGINS, "simulated_hpu"


@pytest.mark.full
class TestAscend(attention.AttentionContract):
    plugins, provider, device, dtype = PLUGINS, "simulated_ascend", "simulated_npu", "float16"


def test_cuda_makes_the_calls_that_have_run_on_a_gpu(device):
    """Nothing here shows what a driver does with another order, so try a change in `tests/gpu`."""
    exercise(build("cuda"))
    expected = """
        is_available device_count set_device get_device_properties Stream graph_pool_handle
        device stream
        empty_cache reset_peak_memory_stats Stream.synchronize empty_cache memory_reserved
        max_memory_reserved mem_get_info
        Stream stream Stream.record_event Stream.wait_event Event.query
        CUDAGraph Graph.capture_begin Graph.capture_end Graph.replay
        CUDAGraph Graph.capture_begin Graph.capture_end current_device _C._cuda_endAllocateToPool
        graph_pool_handle
        Stream.record_event Event.synchronize
        Stream.synchronize Stream.synchronize empty_cache graph_pool_handle
    """
    assert [name for name, *_ in device.calls] == expected.split()
    keywords = [keywords for *_, keywords in device.calls if keywords]
    assert keywords == [{"capture_error_mode": "thread_local"}] * 2


@pytest.mark.parametrize("vendor", ["cuda", "rocm", "npu", "xpu"])
def test_a_step_that_waits_for_the_device_runs_unrecorded(vendor, caplog):
    platform = build(vendor)
    with platform.activate():
        buffer = platform.upload(np.ones(4, np.float32))
        steps = (lambda: buffer * buffer.sum().item(), lambda: buffer * 8)
        replays = [platform.recorder.record(step) for step in steps]
        buffer.fill_(2)
        assert [platform.download(replay()).wait()[0] for replay in replays] == [16, 16]
    assert caplog.text.count("can't be captured") == 1
    assert ("not yet been run" in caplog.text) == (vendor != "cuda")


@pytest.mark.parametrize("vendor", VENDORS)
def test_the_kv_pool_leaves_room_for_activations(vendor):
    def budget(**context):
        return build(vendor, **context).kv_budget(lambda: None)

    assert budget() == FREE - 2 * (PEAK - HELD) - GIB
    assert budget(memory_fraction=0.5) == TOTAL // 2 - HELD
    with pytest.raises(ConfigurationError, match=r"54\.0 GiB of KV, but 36\.0 GiB is free"):
        budget(memory_fraction=1.0)


@pytest.mark.parametrize("vendor", VENDORS)
def test_missing_devices_are_refused_with_the_vendors_variable(vendor, device):
    with pytest.raises(ConfigurationError, match=r"3 visible [GNH]PUs, .* sees 2\. .* widen [A-Z]"):
        build(vendor, all_device_indices=(0, 2))
    device.available = False
    with pytest.raises(ConfigurationError, match=r"can't start .* set device=cpu"):
        build(vendor)


def test_an_npu_captures_few_sizes_unless_told_otherwise():
    recorder = build("npu").recorder
    assert recorder.decode_sizes == [2**power for power in range(11)]
    assert recorder.mixed_sizes == [2**power for power in range(4, 12)]
    assert build("npu", {"cuda_graph_bs": [3, 5]}).recorder.decode_sizes == [3, 5]


def test_an_hpu_refuses_lazy_mode_and_a_second_process(device):
    with pytest.raises(ConfigurationError, match="one process at a time"):
        build("hpu", all_device_indices=(0, 0))
    device.lazy = True
    with pytest.raises(ConfigurationError, match="PT_HPU_LAZY_MODE=0"):
        build("hpu")


def test_a_vendors_package_that_fails_to_import_is_named(monkeypatch):
    def fail(name):
        raise OSError("libhccl.so: cannot open shared object file")

    monkeypatch.setattr("graftwork_hardware_accelerator.platform.import_module", fail)
    with pytest.raises(ConfigurationError, match="torch_npu can't be imported: libhccl"):
        build("npu")


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"dtype": torch.float32}, "float16 or bfloat16"),
        ({"spec": replace(SPEC, window=8)}, "sliding window"),
        ({"spec": replace(SPEC, head_dim=72)}, "head size"),
        ({"page_size": 256}, "page_size"),
    ],
)
def test_ascend_refuses_what_its_operators_do(keywords, reason):
    with pytest.raises(ConfigurationError, match=reason):
        build_ascend(build("npu"), "decode", **keywords)


@pytest.mark.parametrize("vendor", VENDORS)
def test_collectives_that_torch_lacks_are_named(vendor):
    platform = build(vendor)
    if torch.distributed.is_backend_available(platform.collectives):
        pytest.skip(f"This torch has {platform.collectives}.")
    with pytest.raises(ConfigurationError, match=f"Several ranks need {platform.collectives}"):
        platform.process_group(torch.distributed.HashStore(), 0, 1)


@pytest.mark.parametrize("vendor", ["npu", "hpu"])
def test_a_registered_backend_makes_the_group(vendor, monkeypatch):
    backend, store = torch.distributed.Backend, torch.distributed.HashStore()
    store.set("name", "ours")

    def create(given, options):
        return given.store.get("name"), given.group_rank, given.group_size

    monkeypatch.setitem(backend._plugins, "HCCL", backend._BackendPlugin(create, True))
    assert build(vendor).process_group(store, 1, 4) == (b"ours", 1, 4)
    assert not torch.distributed.is_initialized()


@pytest.mark.full
@pytest.mark.parametrize("vendor", VENDORS)
def test_an_engine_matches_transformers(variant, vendor, device):
    path, options = variant("llama"), {"max_total_tokens": 2048, "max_running_requests": 4}
    options |= {"chunked_prefill_size": 32, "dtype": "float32", "in_process": True}
    options |= {"plugins": PLUGINS, "device": f"simulated_{vendor}"}
    with Engine(model_path=path, **options) as engine:
        device.calls.clear()
        check_greedy(engine, Reference(path), branching_prompts()[:3], 4)
    assert ("Graph.replay" in [name for name, *_ in device.calls]) == (vendor != "hpu")
