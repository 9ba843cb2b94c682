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
from torch.utils._pytree import tree_leaves, tree_map_only

from graftwork.api import Recorder

logger = logging.getLogger("graftwork")

T = TypeVar("T")

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_READS = {"tolist", "numpy", "item", "__array__", "__bool__", "__index__", "__int__", "__float__"}
# Their results' shapes or places follow the inputs' values too, though no tag of torch's says so.
_UNTAGGED = {
    "lift_fresh.default", "narrow.Tensor", "nonzero_numpy.default",
    "repeat_interleave.self_Tensor", "tensor_split.tensor_indices_or_sections", "where.default",
}  # fmt: skip


class Unrecordable(Exception):
    """The step's work depends on what the host sees."""


class _Buffers:
    """Memory for intermediate results, which all recordings share, since one runs at a time."""

    def __init__(self) -> None:
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        self.by_address: dict[int, Tensor] = {}

    def lend(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Its memory is lent again once the result and its views are gone."""
        size = math.prod(shape) * dtype.itemsize
        capacity = 1 << max(size - 1, 63).bit_length()
        free = self._free[capacity]
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            buffer = free.pop() if free else torch.zeros(capacity, dtype=torch.uint8)
            loan = buffer.numpy()
            weakref.finalize(loan, free.append, buffer)
            self.by_address[buffer.data_ptr()] = buffer
            return torch.from_numpy(loan)[:size].view(dtype).view(shape)

    def lend_like(self, tensor: Tensor) -> Tensor:
        count = tensor.untyped_storage().nbytes() // tensor.itemsize
        return _laid_out_as(tensor, self.lend([count], tensor.dtype))

    def without_loan(self, tensor: Tensor) -> Tensor:
        """The same memory, for a call on a tape, which must not keep it from being lent again."""
        buffer = self.by_address.get(_address(tensor))
        return tensor if buffer is None else _laid_out_as(tensor, buffer.view(tensor.dtype))


class Tape:
    def __init__(self, buffers: _Buffers) -> None:
        self.calls: list[Callable[[], object]] = []
        self.empty = buffers.lend
        self._buffers = buffers
        self._kept: list[Tensor] = []

    def keep(self, tensor: Tensor) -> None:
        """Have its memory last as long as the tape, for a call that holds only its address."""
        if _address(tensor) not in self._buffers.by_address:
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
            with _Reads(), _Ops(tape, self._buffers):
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
    def __init__(self, tape: Tape, buffers: _Buffers) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape = tape
        self._buffers = buffers

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, without_loan = kwargs or {}, self._buffers.without_loan
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func.namespace != "aten" or not _has_fixed_effect(func, inputs):
            raise Unrecordable(func)
        positional, keywords = tree_map_only(Tensor, without_loan, (args, kwargs))
        call = partial(func, *positional, **keywords)
        if func._schema.is_mutable:
            self._tape.calls.append(call)
            return _written(func, args, kwargs)
        # It changes nothing, so it can run on stale inputs to show what its results look like.
        result = func(*args, **kwargs)
        outputs = tree_leaves(result)
        if not all(isinstance(output, Tensor) for output in outputs):
            raise Unrecordable(func)
        are_views = [_address(output) in map(_address, inputs) for output in outputs]
        if all(are_views):
            return result
        if any(are_views):
            raise Unrecordable(func)
        lent = tree_map_only(Tensor, self._buffers.lend_like, result)
        if func._opname not in _ALLOCATIONS:
            places = list(map(without_loan, tree_leaves(lent)))
            _store(func, outputs, places)  # Later ops may need valid indices.
            self._tape.calls.append(lambda: _store(func, call(), places))
        return lent


def _has_fixed_effect(func: Any, inputs: list[Tensor]) -> bool:
    """Whether it makes results of the same shapes each time, from tensors that stay in place."""
    if func._opname == "index":
        return all(index.dtype not in (torch.bool, torch.uint8) for index in inputs[1:])
    tags = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view
    return func.__name__ not in _UNTAGGED and not any(tag in func.tags for tag in tags)


def _written(func: Any, args: Any, kwargs: Any) -> Tensor:
    """What an op that works in place returns."""
    if func._opname.endswith("_") and isinstance(args[0], Tensor):
        return args[0]
    if isinstance(out := kwargs.get("out"), Tensor) and out.numel():
        return out
    raise Unrecordable(func)


def _store(func: Any, result: Tensor | Sequence[Tensor], places: list[Tensor]) -> None:
    results = [result] if isinstance(result, Tensor) else result
    for place, fresh in zip(places, results, strict=True):
        if place.shape != fresh.shape:
            raise RuntimeError(f"The result of {func} has changed its shape since it was recorded.")
        place.copy_(fresh)


def _laid_out_as(model: Tensor, memory: Tensor) -> Tensor:
    return memory.as_strided(model.shape, model.stride(), model.storage_offset())


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
