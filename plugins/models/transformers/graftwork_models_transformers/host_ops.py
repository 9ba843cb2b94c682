"""Finds out whether a step can be recorded and replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READS_PAST_THE_DISPATCHER = {"tolist", "numpy", "cpu", "__array__"}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put", "index_put_"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def host_ops(step: Callable[[], object], device: torch.device) -> list[str]:
    """The ops in `step` that move values to or from the host, which no replay would repeat."""
    found: list[str] = []
    with _Ops(found, device), _Reads(found):
        step()
    return list(dict.fromkeys(found))


class _Reads(TorchFunctionMode):
    def __init__(self, found: list[str]) -> None:
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READS_PAST_THE_DISPATCHER:
            self._found.append(name)
        return func(*args, **kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, found: list[str], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._found = found
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # Such as `where` and `one_hot`: only their parts say what they need.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        name = func.overloadpacket.__name__
        if name in _INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = name == "lift_fresh" or bool(_NEEDS_VALUES & set(func.tags))
        if waits or any(isinstance(a, Tensor) and a.device.type != self._device.type for a in args):
            self._found.append(name)
        return func(*args, **kwargs)
