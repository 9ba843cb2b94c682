"""The groups over which trainers send weights, by name."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.api import (
    Platform,
    RequestError,
    SentTensor,
    TrainerGroup,
    TrainerGroupContext,
    name_failure,
)
from graftwork.registry import Setup
from graftwork.registry.settings import RolloutOptions
from graftwork.transport.commands import JoinGroup, LeaveGroup

logger = logging.getLogger("graftwork")


class TrainerGroups:
    def __init__(self, setup: Setup, platform: Platform) -> None:
        self._setup = setup
        self._platform = platform
        self._groups: dict[str, TrainerGroup] = {}

    def join(self, command: JoinGroup) -> str:
        name, rank, size = command.group_name, command.rank_offset, command.world_size
        if name in self._groups:
            raise RequestError(f"The group {name!r} exists. Destroy it first, or use another name.")
        if rank >= size:
            raise RequestError(f"rank_offset must be below world_size, which is {size}.")
        context = TrainerGroupContext(
            platform=self._platform,
            name=name,
            host=command.master_address,
            port=command.master_port,
            rank=rank,
            size=size,
            timeout=self._setup.get(RolloutOptions).dist_timeout,
        )
        entry = self._setup.lookup("trainer_group", command.backend)
        self._groups[name] = self._setup.build(entry, context)
        return f"Joined the group {name!r} as rank {rank}."

    def leave(self, command: LeaveGroup) -> str:
        group = self._find(command.group_name)
        del self._groups[command.group_name]
        group.close()
        return f"Left the group {command.group_name!r}."

    def receive(self, name: str, bucket: Sequence[SentTensor]) -> Sequence[Tensor]:
        group = self._find(name)
        try:
            tensors = group.receive(bucket)
            found = [torch.is_tensor(one) and (one.dtype, one.shape) for one in tensors]
            if found != [(sent.dtype, sent.shape) for sent in bucket]:
                raise TypeError("it must return the tensors that were announced")
            self._platform.synchronize()
        except Exception as error:
            # Even for want of room, or the next update would get the rest of this one.
            self._abort(name)
            raise RequestError(
                f"The update broke off, and the weights are unchanged. The group {name!r} is "
                f"gone: create it again. {name_failure(error)}: {error}"
            ) from None
        return tensors

    def close(self) -> None:
        for name in list(self._groups):
            self._abort(name)

    def _abort(self, name: str) -> None:
        try:
            self._groups.pop(name).abort()
        except Exception:
            logger.exception("The group %r can't be aborted.", name)

    def _find(self, name: str) -> TrainerGroup:
        if name not in self._groups:
            raise RequestError(f"There is no group {name!r}. Call init_weights_update_group first.")
        return self._groups[name]
