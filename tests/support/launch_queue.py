"""Makes CPU tensors behave like an accelerator's: an op is launched now and runs later."""

import functools
from collections import deque
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten

_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_READS_BEHIND_THE_DISPATCHER = {"tolist", "numpy", "__array__", "cpu"}
_layouts = {}
"""Meta tensors for each op and input layout seen so far, since meta kernels are slow."""


def poison(tensor):
    """Fill with values that spoil whatever reads them: NaN, or an index that is out of range."""
    if tensor.is_floating_point():
        return tensor.fill_(torch.nan)
    return tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max // 2)


@contextmanager
def immediately():
    """Ops inside run at once, and on the present contents of their tensors."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class Capture:
    """What was launched while recording: functions to queue again, and the tensors they made."""

    def __init__(self):
        self.work = []
        self.allocated = []


class LaunchQueue(TorchDispatchMode):
    """Gives each op poisoned outputs, and fills them only when `run` reaches the op."""

    def __init__(self):
        super().__init__()
        self.pending = deque()
        self.capture = None
        self.syncs = []
        """The ops that needed values on the host, and so would have waited for a device."""

    @contextmanager
    def installed(self):
        with self, _HostReads(self):
            yield

    def launch(self, work):
        (self.capture.work if self.capture else self.pending).append(work)

    def run(self, until=lambda: False):
        if self.capture:
            raise RuntimeError("A step waited for the device while it was being recorded.")
        with immediately(), torch.inference_mode():
            while self.pending and not until():
                self.pending.popleft()()

    def sync_for(self, name):
        self.syncs.append(name)
        self.run()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        kind = _classify(func)
        if kind == "composite":
            # Ops such as `reshape` and `to` are a view or a copy depending on their arguments.
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if kind == "view" or _on_meta(args, kwargs):
            return func(*args, **kwargs)
        if kind == "allocation":
            return self._track(poison(func(*args, **kwargs)))
        if kind == "sync" or (func is aten.index.Tensor and _has_mask(args[1])):
            self.sync_for(str(func))
            return func(*args, **kwargs)
        op = functools.partial(func, *_freeze(args), **{k: _freeze(v) for k, v in kwargs.items()})
        if kind == "mutation":
            self.launch(op)
            return _mutated(func, args, kwargs)
        outputs = _map(self._allocate, _output_layouts(func, args, kwargs))
        self.launch(functools.partial(_fill, _freeze(outputs), op))
        return outputs

    def _allocate(self, like):
        return self._track(poison(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)))

    def _track(self, tensor):
        if self.capture:
            self.capture.allocated.append(tensor)
        return tensor


class _HostReads(TorchFunctionMode):
    def __init__(self, queue):
        self._queue = queue

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") not in _READS_BEHIND_THE_DISPATCHER:
            return func(*args, **kwargs or {})
        self._queue.sync_for(func.__name__)
        with immediately():
            return func(*args, **kwargs or {})


@functools.cache
def _classify(func):
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return "composite"
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return "view"
    if func.overloadpacket in _ALLOCATIONS:
        return "allocation"
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    if needs_values & set(func.tags) and func is not aten.index.Tensor:
        return "sync"
    return "mutation" if func._schema.is_mutable else "function"


def _output_layouts(func, args, kwargs):
    key = (func, repr(_map(_layout, [*args, *kwargs.values()])), *kwargs)
    if key not in _layouts:
        meta = {name: _map(_to_meta, value) for name, value in kwargs.items()}
        if any(argument.name == "device" for argument in func._schema.arguments):
            meta["device"] = torch.device("meta")
        _layouts[key] = func(*_map(_to_meta, args), **meta)
    return _layouts[key]


def _on_meta(args, kwargs):
    """Such an op has no values, and so launches nothing."""
    if kwargs.get("device"):
        return str(kwargs["device"]) == "meta"
    inputs = args[0] if args and isinstance(args[0], list | tuple) else args
    return any(isinstance(value, torch.Tensor) and value.is_meta for value in inputs)


def _has_mask(indices):
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _mutated(func, args, kwargs):
    outs = tuple(kwargs[argument.name] for argument in func._schema.arguments if argument.is_out)
    if not func._schema.returns:
        return None
    return outs if len(outs) > 1 else (outs or args)[0]


def _map(function, value):
    if isinstance(value, list | tuple):
        mapped = [_map(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return function(value) if isinstance(value, torch.Tensor) else value


def _freeze(value):
    """The same memory, with shapes that a later `squeeze_` or the like can't change."""
    return _map(torch.Tensor.detach, value)


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype


def _to_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _fill(outputs, op):
    results = op()
    if isinstance(outputs, torch.Tensor):
        outputs, results = [outputs], [results]
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)
