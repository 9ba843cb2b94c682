"""Turns one call into a command for each replica, and their answers into one."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from graftwork.api import RequestError
from graftwork.transport import commands
from graftwork.transport.commands import Command
from graftwork.transport.messages import Reply

_Times = dict[str, dict[str, float]]


def spread(command: Command, ranks: Collection[int], num_ranks: int) -> dict[int, Command]:
    match command:
        case commands.JoinGroup(rank_offset=first, world_size=size):
            # Refused here, or the replicas that do fit would wait for the trainer.
            if (needed := first + len(ranks) * num_ranks) > size:
                raise RequestError(
                    f"Each of the {len(ranks)} replicas joins with {num_ranks} ranks, from "
                    f"rank_offset={first}, so world_size must be at least {needed}, not {size}."
                )
            return {
                rank: replace(command, rank_offset=first + i * num_ranks)
                for i, rank in enumerate(ranks)
            }
        case commands.StartTrace():
            return {rank: replace(command, label=f"-DP-{rank}") for rank in ranks}
    return dict.fromkeys(ranks, command)


def merge(command: Command, replies: Mapping[int, Reply], num_ranks: int) -> Any:
    """The one answer. Raises `RequestError`, which says who did what, unless all have succeeded."""
    values = {}
    refusals = defaultdict(list)
    for rank, reply in sorted(replies.items()):
        if reply.refusal is None:
            values[rank] = reply.value
        else:
            refusals[reply.refusal].append(rank)
    if not refusals:
        return _combine(command, values, num_ranks)
    if not values and len(refusals) == 1:
        raise RequestError(*refusals)
    parts = [f"It failed on {_named(ranks)}: {refusal}" for refusal, ranks in refusals.items()]
    if values:
        parts.insert(0, f"The call took effect only on {_named(values)}, so the replicas differ.")
    raise RequestError(" ".join(parts))


def _combine(command: Command, values: Mapping[int, Any], num_ranks: int) -> Any:
    first, *others = values.values()
    match command:
        case commands.GetState():
            return [{"dp_rank": rank, **state} for rank, state in values.items()]
        case commands.FlushCache():
            return all(values.values())
        case commands.Update():
            return first[0], sum(num_waiting for _, num_waiting in values.values())
        case commands.JoinGroup(group_name=name, rank_offset=offset) if others:
            last = offset + len(values) * num_ranks - 1
            return f"Joined the group {name!r} as ranks {offset} to {last}."
        case commands.LoadAdapter() | commands.UnloadAdapter() | commands.ListAdapters():
            return {name: path for name, path in first.items() if all(name in o for o in others)}
        case commands.GetStageTimes():
            return _sum_times(values.values())
    return first


def _sum_times(reports: Iterable[_Times]) -> _Times:
    total: _Times = {}
    for report in reports:
        for stage, times in report.items():
            so_far = total.setdefault(stage, dict.fromkeys(times, 0))
            for name, value in times.items():
                so_far[name] = (max if name == "max_seconds" else sum)((so_far[name], value))
    return total


def _named(ranks: Collection[int]) -> str:
    return f"replica{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
