"""Replaces weights in place, once all of an update has been checked."""

import math
import mmap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graftwork.api import ConfigurationError, Model, ModelConfig, RequestError, SentTensor
from graftwork.api.models import Conversion
from graftwork.registry import Setup
from graftwork.registry.loading import open_loader
from graftwork.registry.prepared import fits
from graftwork.runner.control import Handlers, Later
from graftwork.runner.rollouts.groups import TrainerGroups
from graftwork.runner.rollouts.memory import Memory
from graftwork.runner.weights import name_in_model, read_checkpoint
from graftwork.scheduler import Scheduler
from graftwork.transport.commands import (
    BeginUpdate,
    EndUpdate,
    TensorInfo,
    Update,
    UpdateFromDisk,
    UpdateFromFile,
    UpdateFromGroup,
)

_Places = dict[tuple[int, ...], Conversion]


@dataclass
class Updates:
    """Each update answers with a message, and the number of requests that waited for it."""

    setup: Setup
    model: Model
    scheduler: Scheduler
    memory: Memory
    groups: TrainerGroups
    _has_begun: bool = False

    def __post_init__(self) -> None:
        context = self.model.context
        self._pooling = context.config.pooling() if context.is_embedding else None

    @property
    def handlers(self) -> Handlers:
        return {
            UpdateFromDisk: self._from_disk,
            UpdateFromFile: self._from_file,
            UpdateFromGroup: self._from_group,
            BeginUpdate: self._begin,
            EndUpdate: self._end,
        }

    def _begin(self, _: BeginUpdate) -> Later:
        def close_gate() -> str:
            # A trainer that tires of waiting ends its update, and won't do so again.
            if not self._has_begun:
                raise RequestError("end_weight_update came while this waited for requests to end.")
            self.scheduler.gate.close("weight_update")
            return "Requests wait until end_weight_update."

        self._has_begun = True
        return Later(close_gate)

    def _end(self, _: EndUpdate) -> str:
        self._has_begun = False
        self.scheduler.gate.open("weight_update")
        return "The weight update has ended."

    def _from_disk(self, command: UpdateFromDisk) -> Later:
        self._need_memory()
        # The engine's own load_format is not inherited, as it is often the one for random weights.
        place = {"model_path": command.model_path, "load_format": command.load_format}
        _, loader = open_loader(Setup(self.setup.given | place | {"model": None, "revision": None}))
        path = loader.context.source.path
        found, served = loader.config().architecture, self.model.context.config.architecture
        if found != served:
            raise RequestError(f"{path} holds a {found}, but this is a {served}.")
        self._check_quantization(path, loader.config())
        if self._pooling and loader.config().pooling() != self._pooling:
            raise RequestError(f"{path} has other pooling settings or labels.")
        if (saved := loader.config().prepared) and not fits(saved, self.setup):
            raise RequestError(f"{path} was saved with another model_impl or quantization.")
        # Read twice, as there may be no room for a second copy.
        names = [name for name, _ in read_checkpoint(self.model, loader)]
        return self._write_later(command, names, read_checkpoint(self.model, loader))

    def _check_quantization(self, path: str, found: ModelConfig) -> None:
        # Settings alone don't tell: a loader may state them for weights that it hands over plain.
        own = self.model.context.quantization
        if own and own.context.stored:
            if found.quantization != own.context.settings:
                raise RequestError(f"{path} is quantized otherwise than this model.")
        elif found.quantization and found.stored_tensors():
            raise RequestError(
                f"{path} is quantized otherwise than this model, which was loaded from plain or "
                "random weights. Give a plain checkpoint, or start the engine on this one."
            )

    def _from_file(self, command: UpdateFromFile) -> Later:
        self._need_memory()
        places = self._place(command.tensors)
        with open(command.path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return self._convert_later(command, places, lambda i: _view(data, command.tensors[i]))

    def _from_group(self, command: UpdateFromGroup) -> Later:
        # Received before it is checked: the trainer sends regardless, and would hang on a refusal.
        bucket = [SentTensor(name=i.name, dtype=_dtype(i), shape=i.shape) for i in command.tensors]
        received = self.groups.receive(command.group_name, bucket)
        self._need_memory()
        places = self._place(command.tensors)
        return self._convert_later(command, places, received.__getitem__)

    def _need_memory(self) -> None:
        if not self.memory.weights.resident:
            raise RequestError(
                "The weights' memory is released. Call resume_memory_occupation(['weights']) first."
            )

    def _place(self, bucket: Sequence[TensorInfo]) -> _Places:
        """How the tensors that the model uses are loaded, by their indices in `bucket`."""
        places: _Places = {}
        indices: dict[str, int] = {}
        given: set[str] = set()
        for index, info in enumerate(bucket):
            if (name := name_in_model(self.model, info.name)) is None:
                continue
            conversion = self._conversion(name, info)
            if name in indices or not given.isdisjoint(conversion.names):
                raise RequestError(f"{info.name} is given twice. Give each weight once.")
            indices[name], sources = index, conversion.together or [name]
            if all(source in indices for source in sources):
                given.update(conversion.names)
                places[tuple(map(indices.pop, sources))] = conversion
        for name, index in indices.items():
            others = ", ".join(self._conversion(name, bucket[index]).together)
            raise RequestError(f"One weight is made from {others}. Send them all in one call.")
        return places

    def _conversion(self, name: str, info: TensorInfo) -> Conversion:
        context = self.model.context
        weights = context.weights
        if not (conversion := context.conversion(name)):
            raise RequestError(
                f"The model has no weight {info.name!r}. Use the checkpoint's names, "
                f"such as {next(iter(weights))!r}."
            )
        if not conversion.fits(info.shape):
            shape = tuple(conversion.shape)
            raise RequestError(f"{info.name} has the shape {info.shape}, but must be {shape}.")
        weight, is_float = weights[conversion.names[0]], _dtype(info).is_floating_point
        if not conversion.together and is_float != weight.is_floating_point():
            raise RequestError(f"{info.name} is {info.dtype}. Send {weight.dtype}.")
        is_packed_here = not conversion.together and conversion.names[0] in context.packed
        if is_packed_here and _dtype(info).itemsize < 2:
            raise RequestError(f"{info.name} is {info.dtype}. Send it plain, to be packed here.")
        return conversion

    def _convert_later(
        self, command: Update, places: _Places, tensor_at: Callable[[int], Tensor]
    ) -> Later:
        names = [name for conversion in places.values() for name in conversion.names]
        stored = [(how, list(map(tensor_at, indices))) for indices, how in places.items()]
        for how, arguments in stored:
            if how.together:  # Packed tensors may be refused, which must come before any write.
                try:
                    how.convert(*arguments)
                except ConfigurationError as error:
                    raise RequestError(str(error)) from None
        tensors = (part for how, arguments in stored for part in how.apply(*arguments))
        return self._write_later(command, names, tensors)

    def _write_later(
        self, command: Update, names: Collection[str], tensors: Iterable[tuple[str, Tensor]]
    ) -> Later:
        def write() -> tuple[str, int]:
            if command.flush_cache:
                self.scheduler.retract_all()
            self.scheduler.forget_kv()
            self.memory.write(names, tensors)
            state = self.scheduler.state()
            num_paused = state["num_running_reqs"] + state["num_waiting_reqs"]
            return f"Updated {len(names)} of {len(self.model.context.weights)} weights.", num_paused

        if command.abort_all_requests:
            self.scheduler.abort_all()
        return Later(write)


def _dtype(info: TensorInfo) -> torch.dtype:
    dtype = vars(torch).get(info.dtype.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise RequestError(f"The dtype of {info.name} must be one of torch's, such as bfloat16.")
    return dtype


def _view(data: mmap.mmap, info: TensorInfo) -> Tensor:
    count = math.prod(info.shape)
    flat = torch.frombuffer(data, dtype=_dtype(info), count=count, offset=info.offset)
    return flat.view(info.shape)
