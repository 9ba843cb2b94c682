"""Records a step as a tape of calls, so that a replay runs none of the model's Python.

Native kernels write to the tape themselves, and a run of them becomes one call. PyTorch's ops
between them are kept as they are. A step that does anything else is not recorded.
"""

import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from graftwork.api import Recorder

logger = logging.getLogger("graftwork")

T = TypeVar("T")

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_READS = {"tolist", "numpy", "item", "__array__", "__bool__", "__index__", "__int__", "__float__"}


class Unrecordable(Exception):
    """The step's work depends on what the host sees."""


class _Buffers:
    """Memory for intermediate results, which all recordings share, since one runs at a time."""

    def __init__(self) -> None:
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        self.addresses: set[int] = set()

    def lend(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Its memory is lent again once the result and its views are gone."""
        size = math.prod(shape) * dtype.itemsize
        capacity = 1 << max(size - 1, 63).bit_length()
        free = self._free[capacity]
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            buffer = free.pop() if free else torch.zeros(capacity, dtype=torch.uint8)
            loan = buffer.numpy()
            weakref.finalize(loan, free.append, buffer)
            self.addresses.add(buffer.data_ptr())
            return torch.from_numpy(loan)[:size].view(dtype).view(shape)


class Tape:
    def __init__(self, buffers: _Buffers) -> None:
        self.calls: list[Callable[[], object]] = []
        self.empty = buffers.lend
        self._buffers = buffers
        self._kept: list[Tensor] = []

    def keep(self, tensor: Tensor) -> None:
        """Have its memory last as long as the tape, for a call that holds only its address."""
        if _address(tensor) not in self._buffers.addresses:
            self._kept.append(tensor)

    def play(self, result: T) -> T:
        for call in self.calls:
            call()
        return result


class TapeRecorder(Recorder):
    # Padding would cost real work. Beyond these sizes, and with prompts, Python's share is small.
    decode_sizes = range(1, 129)
    on_demand = True

    def __init__(self) -> None:
        self.tape: Tape | None = None
        """That of the step being recorded."""
        self.pays = False
        """Set by native kernels. PyTorch's ops alone are no faster from a tape."""
        self._buffers = _Buffers()

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        if not self.pays:
            return step
        self.tape = tape = Tape(self._buffers)
        try:
            with _Reads(), _Ops(tape):
                result = step()
        except Exception as error:  # It has just run well, so only recording it can be at fault.
            logger.debug("A step will run unrecorded: %r", error)
            return step
        finally:
            self.tape = None
        return partial(tape.play, result)

    def interrupt(self, work: Callable[[], None]) -> None:
        assert self.tape
        self.tape.calls.append(work)

    def refuse_host_work(self) -> None:
        if self.tape:
            raise Unrecordable("It has work for the host.")

    def forget_buffers(self) -> None:
        self._buffers = _Buffers()


class _Reads(TorchFunctionMode):
    """A CPU tensor can be read without any op."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS:
            raise Unrecordable(func)
        return func(*args, **kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape = tape

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, name = partial(func, *args, **kwargs or {}), func._opname
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func.namespace != "aten" or not _has_fixed_effect(func, inputs):
            raise Unrecordable(func)
        if func._schema.is_mutable:
            self._tape.calls.append(call)
            return _written(func, args, kwargs or {})
        # It changes nothing, so it can run on stale inputs to show what its results look like.
        result = call()
        outputs = tree_leaves(result)
        if not all(isinstance(output, Tensor) for output in outputs):
            raise Unrecordable(func)
        are_views = set(map(_address, outputs)) <= set(map(_address, inputs))
        if not are_views and name not in _ALLOCATIONS:
            self._tape.calls.append(partial(_compute, call, [out.detach() for out in outputs]))
        return result


def _has_fixed_effect(func: Any, inputs: list[Tensor]) -> bool:
    """Whether it makes results of the same shapes each time, from tensors that stay in place."""
    if func._opname == "index":
        return all(index.dtype not in (torch.bool, torch.uint8) for index in inputs[1:])
    tags = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view
    return func._opname != "lift_fresh" and not any(tag in func.tags for tag in tags)


def _written(func: Any, args: Any, kwargs: Any) -> Tensor:
    """What an op that works in place returns."""
    if func._opname.endswith("_") and isinstance(args[0], Tensor):
        return args[0]
    if isinstance(out := kwargs.get("out"), Tensor) and out.numel():
        return out
    raise Unrecordable(func)


def _compute(call: Callable[[], Any], places: list[Tensor]) -> None:
    result = call()
    results = [result] if isinstance(result, Tensor) else result
    for place, fresh in zip(places, results, strict=True):
        if place.shape != fresh.shape:
            raise RuntimeError(f"The result of {call} has changed its shape since it was recorded.")
        place.copy_(fresh)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
