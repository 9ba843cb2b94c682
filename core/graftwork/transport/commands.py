"""What a `Call` can ask of the step loop. The annotations are the checks on a caller's values."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MemoryTag = Literal["kv_cache", "weights", "cuda_graph"]
Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Name = Annotated[str, Meta(min_length=1, max_length=1024)]


class _Command(Struct, tag=True, frozen=True):
    pass


class GetState(_Command, frozen=True):
    pass


class FlushCache(_Command, frozen=True):
    pass


class ClearStorage(_Command, frozen=True):
    pass


class Pause(_Command, frozen=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class Continue(_Command, frozen=True):
    pass


class ReleaseMemory(_Command, frozen=True):
    tags: frozenset[MemoryTag] = frozenset()
    """None of them means all."""


class ResumeMemory(_Command, frozen=True):
    tags: frozenset[MemoryTag] = frozenset()


class TensorInfo(Struct, frozen=True):
    name: _Name
    dtype: _Name
    """As torch names it."""
    shape: tuple[Size, ...]
    offset: Size = 0
    """Where its bytes start, if it is in a file."""


class Update(_Command, frozen=True, kw_only=True):
    flush_cache: bool = True
    abort_all_requests: bool = False
    weight_version: _Name | None = None


class UpdateFromDisk(Update, frozen=True):
    model_path: _Name
    load_format: _Name | None = None


class UpdateFromFile(Update, frozen=True):
    path: str
    tensors: list[TensorInfo]


class UpdateFromGroup(Update, frozen=True):
    group_name: _Name
    tensors: list[TensorInfo]


class BeginUpdate(_Command, frozen=True):
    pass


class EndUpdate(_Command, frozen=True):
    pass


class JoinGroup(_Command, frozen=True):
    master_address: _Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, lt=2**31)]
    world_size: Annotated[int, Meta(ge=2, lt=2**31)]
    group_name: _Name
    backend: _Name


class LeaveGroup(_Command, frozen=True):
    group_name: _Name


class LoadAdapter(_Command, frozen=True):
    lora_name: _Name
    lora_path: _Name
    pinned: bool = False


class UnloadAdapter(_Command, frozen=True):
    lora_name: _Name


class ListAdapters(_Command, frozen=True):
    pass


class StartTrace(_Command, frozen=True):
    output_dir: _Name
    start_step: Size = 0
    num_steps: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    activities: frozenset[_Name] | None = None
    with_stack: bool = False
    record_shapes: bool = False
    profile_by_stage: bool = False
    label: str = ""
    """Tells the files of several replicas apart."""


class StopTrace(_Command, frozen=True):
    pass


class GetStageTimes(_Command, frozen=True):
    reset: bool = False


class SetVocabulary(_Command, frozen=True):
    """Sent once, ahead of any request with a grammar or a thinking budget."""

    tokens: list[bytes]
    special_ids: list[int]
    end_token_id: int


class Observe(_Command, frozen=True):
    """From now on, send `Timings` and `Figures`."""


class OpenSeat(_Command, frozen=True):
    """Answered, with its number, by the switchboard of a loop in a child process."""


class CloseSeat(_Command, frozen=True):
    seat: int


Command = (
    GetState
    | FlushCache
    | ClearStorage
    | Pause
    | Continue
    | ReleaseMemory
    | ResumeMemory
    | UpdateFromDisk
    | UpdateFromFile
    | UpdateFromGroup
    | BeginUpdate
    | EndUpdate
    | JoinGroup
    | LeaveGroup
    | LoadAdapter
    | UnloadAdapter
    | ListAdapters
    | StartTrace
    | StopTrace
    | GetStageTimes
    | SetVocabulary
    | Observe
    | OpenSeat
    | CloseSeat
)
