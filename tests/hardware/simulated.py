"""A module shaped like `torch.cuda` whose device is the CPU, running work as late as it may.

The real platforms run on it unchanged. It notes their calls, so that those can be checked.
"""

import ctypes
import functools
from collections import deque
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import torch

from graftwork.api import hookimpl
from graftwork_hardware_accelerator import platform
from tests.hardware import simulated_ascend
from tests.support.launch_queue import Capture, LaunchQueue, immediately

GIB = 2**30
VENDORS = ("cuda", "rocm", "npu", "xpu", "hpu")
TOTAL, FREE, HELD, PEAK = 64 * GIB, 40 * GIB, 10 * GIB, 13 * GIB


class Noted:
    """Stands for `target`, and notes each call as its name, arguments and keywords."""

    def __init__(self, target, calls, prefix=""):
        self.target, self._calls, self._prefix = target, calls, prefix

    def __getattr__(self, name):
        function = getattr(self.target, name)

        def call(*arguments, **keywords):
            self._calls.append((self._prefix + name, arguments, keywords))
            return function(*(getattr(each, "target", each) for each in arguments), **keywords)

        return call


class Stream:
    def __init__(self, device):
        self._device, self.pending = device, deque()

    def run(self, until=lambda: False):
        if self._device.queue.capture:
            raise RuntimeError("operation not permitted when stream is capturing")
        with immediately(), torch.inference_mode():
            while self.pending and not until():
                self.pending.popleft()()

    def synchronize(self):
        self.run()

    def record_event(self):
        return Noted(Event(self), self._device.calls, "Event.")

    def wait_event(self, event):
        self.pending.append(event.synchronize)


class Event:
    def __init__(self, stream):
        self._stream, self._has_run, self._polls = stream, False, 0
        stream.pending.append(lambda: setattr(self, "_has_run", True))

    def synchronize(self):
        self._stream.run(until=lambda: self._has_run)

    def query(self):
        self._polls += 1
        if self._polls > 3:
            self.synchronize()
        return self._has_run


class Graph:
    def __init__(self, device):
        self._device, self._capture = device, Capture()

    def capture_begin(self, pool, **keywords):
        assert pool not in self._device.spoilt_pools
        self._pool, self._device.queue.capture = pool, self._capture
        self._syncs = len(self._device.queue.syncs)

    def capture_end(self):
        self._device.queue.capture = None
        if len(self._device.queue.syncs) > self._syncs:
            self._device.spoilt_pools.add(self._pool)
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        self._device.queue.pending.extend(self._capture.work)


class Device:
    """Its public methods are the module's functions."""

    def __init__(self):
        self.calls, self.queue, self.spoilt_pools = [], LaunchQueue(), set()
        self.available, self.count, self.lazy = True, 2, False
        self._streams_entered = 0

    def is_available(self):
        return self.available

    def device_count(self):
        return self.count

    def set_device(self, device):
        self._current = device

    def current_device(self):
        return 0

    @contextmanager
    def device(self, device):
        yield

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=TOTAL, major=9)

    def is_bf16_supported(self, **keywords):
        return True

    def Stream(self, device):
        return Noted(Stream(self), self.calls, "Stream.")

    @contextmanager
    def stream(self, stream):
        previous, self.queue.pending = self.queue.pending, stream.pending
        self._streams_entered += 1
        try:
            if self._streams_entered > 1:
                yield
            else:
                with self.queue.installed():
                    yield
        finally:
            self.queue.pending = previous
            self._streams_entered -= 1

    def graph_pool_handle(self):
        return len(self.calls)

    def CUDAGraph(self):
        return Noted(Graph(self), self.calls, "Graph.")

    NPUGraph = XPUGraph = CUDAGraph

    def mem_get_info(self):
        return FREE, TOTAL

    def memory_reserved(self):
        return HELD

    def max_memory_reserved(self):
        return PEAK

    memory_allocated, max_memory_allocated = memory_reserved, max_memory_reserved

    def empty_cache(self):
        pass

    def reset_peak_memory_stats(self):
        pass

    def cudart(self):
        return SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)


class Torch:
    """What the platforms' modules get in the place of `torch`."""

    def __init__(self, device):
        self.cuda = self.xpu = Noted(device, device.calls)
        names = (f"_{kind}_endAllocateToPool" for kind in ("cuda", "xpu", "npu"))
        native = SimpleNamespace(**dict.fromkeys(names, lambda index, pool: None))
        self._C = Noted(native, device.calls, "_C.")

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, kind, index):
        return torch.device("cpu")

    def empty(self, shape, *, dtype, pin_memory):
        """Host memory: reading it waits for nothing, and leaving it takes a launched copy."""
        with immediately():
            tensor = torch.full(np.atleast_1d(shape).tolist() if shape != () else (), 99).to(dtype)
            array, alias = tensor.numpy(), tensor.detach()
        tensor.numpy = lambda: array
        tensor.to = lambda device, non_blocking: alias.clone()
        return tensor

    def as_tensor(self, mapped, device):
        layout = mapped.__cuda_array_interface__
        memory = (ctypes.c_uint8 * layout["shape"][0]).from_address(layout["data"][0])
        memory.owner = mapped
        return torch.frombuffer(memory, dtype=torch.uint8)


def install(monkeypatch):
    """Puts a new device under every vendor's platform, and returns it."""
    device = Device()
    stand_in = Torch(device)
    modules = [f"{name}.platform" for name in ("accelerator", "cuda", "rocm", "xpu", "hpu")]
    for name in (*modules, "cuda.host_memory"):
        monkeypatch.setattr(import_module(f"graftwork_hardware_{name}"), "torch", stand_in)
    noted = functools.partial(Noted, calls=device.calls)
    operators = noted(simulated_ascend, prefix="torch_npu.")
    vendors_modules = {
        "torch_npu": SimpleNamespace(
            npu=stand_in.cuda,
            _C=stand_in._C,
            atb=noted(simulated_ascend, prefix="torch_npu.atb."),
            npu_fused_infer_attention_score=operators.npu_fused_infer_attention_score,
        ),
        "torch_npu.op_plugin.atb._atb_ops": noted(simulated_ascend, prefix="_atb_ops."),
        "habana_frameworks.torch.hpu": stand_in.cuda,
        "habana_frameworks.torch.utils.internal": SimpleNamespace(is_lazy=lambda: device.lazy),
    }
    # Not in `sys.modules`, where other libraries would find them.
    monkeypatch.setattr(platform, "import_module", vendors_modules.__getitem__)
    return device


class Simulated:
    """A plugin with the vendors' own records, less their checks, each named `simulated_NAME`."""

    @hookimpl
    def graftwork_platforms(self):
        for name in VENDORS:
            [record] = import_module(f"graftwork_hardware_{name}").graftwork_platforms()
            attention = ["simulated_ascend"] * (name == "npu") + ["torch_native"]
            prefers = {"attention": attention, "kernels": ["torch"], "sampler": ["torch"]}
            yield replace(record, name=f"simulated_{name}", check=None, prefers=prefers)

    @hookimpl
    def graftwork_attention_backends(self):
        [record] = import_module("graftwork_hardware_npu").graftwork_attention_backends()
        yield replace(record, name="simulated_ascend", check=None)
