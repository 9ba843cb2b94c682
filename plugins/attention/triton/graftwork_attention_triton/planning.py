"""Divides a decode step's attention into jobs of similar size, on the host.

A job reads a span of keys. Where several jobs serve one request, each leaves a part: its result and
the log of its total weight. The request's last job to finish merges them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftwork.api import SharedPrefix

Integers = NDArray[np.integer[Any]]

OWN_FIELDS = 9
SHARED_FIELDS = 5
_END = 3
# A part costs about as much to write and merge as this many keys cost to read.
_PART_COST = 64
_MOST_PIECES = 32


def cut(lengths: Integers, size: int) -> tuple[Integers, Integers, Integers]:
    """Pieces of at most `size`: which length each is from, its offset there and its own length."""
    counts = (lengths + (size - 1)) // size
    owners = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * size
    return owners, offsets, np.minimum(lengths[owners] - offsets, size)


@dataclass(frozen=True)
class SharedPlan:
    jobs: Integers
    """Page table row, start, end, first entry in `members` and number of members."""
    members: Integers
    """A request, and the part that it gets from the job."""
    covered: Integers
    """For each request, as are the next two: the position from which its own jobs take over."""
    first_part: Integers
    num_parts: Integers


@dataclass(frozen=True)
class Sharing:
    members_per_job: int
    block: int
    jobs_at_once: int
    max_parts: int
    min_saving: int

    def plan(self, shared: Sequence[SharedPrefix], rows: Integers) -> SharedPlan | None:
        spans, covered = self._worthwhile(shared, len(rows))
        saving = sum((len(span.members) - 1) * (span.end - span.start) for span in spans)
        if not spans or saving < self.min_saving:
            return None
        size = self._piece_size(spans)
        jobs, members, filled = [], [], 0
        for span in spans:
            for first in range(0, len(span.members), self.members_per_job):
                group = span.members[first : first + self.members_per_job]
                for start in range(span.start, span.end, size):
                    end = min(start + size, span.end)
                    jobs.append((rows[group[0]], start, end, filled, len(group)))
                    members.append(group)
                    filled += len(group)
        jobs.sort(key=lambda job: job[1] - job[2])
        requests = np.concatenate(members)
        parts = requests.argsort(kind="stable").argsort()
        num_parts = np.bincount(requests, minlength=len(rows))
        return SharedPlan(
            np.array(jobs, np.int32),
            np.stack([requests, parts], axis=1).astype(np.int32),
            covered,
            num_parts.cumsum() - num_parts,
            num_parts,
        )

    def _worthwhile(
        self, shared: Sequence[SharedPrefix], count: int
    ) -> tuple[list[SharedPrefix], Integers]:
        """A span that is passed over falls to its children, or to each member's own jobs."""
        spans, covered, room = [], np.zeros(count, np.int32), self.max_parts
        part_cost = min(_PART_COST, self.min_saving)
        for span in shared:
            start, size = int(covered[span.members[0]]), len(span.members)
            if size <= room and (size - 1) * (span.end - start) > size * part_cost:
                spans.append(SharedPrefix(start, span.end, span.members))
                covered[span.members] = span.end
                room -= size
        return spans, covered

    def _piece_size(self, spans: Sequence[SharedPrefix]) -> int:
        """The cut that should finish soonest, of those whose parts fit."""
        lengths, members = np.array([(s.end - s.start, len(s.members)) for s in spans]).T
        sizes = -(-lengths.max() // (np.arange(1, _MOST_PIECES + 1) * self.block)) * self.block
        pieces = -(-lengths // sizes[:, None])
        rounds = -(-(pieces @ -(-members // self.members_per_job)) // self.jobs_at_once)
        time = np.where(pieces @ members <= self.max_parts, rounds * (sizes + 256), np.inf)
        return int(sizes[time.argmin()])


class OwnJobs:
    """At most `spare_jobs` more jobs than requests, longest first, and then zeros.

    A job holds its request, page table row, start and end; its part, the request's first own part
    and how many those are; and the same two for the request's shared parts.
    """

    def __init__(self, block: int, spare_jobs: int) -> None:
        self._block = block
        self._spare_jobs = spare_jobs
        self._cuts: tuple[object, ...] = ()
        self._shared: SharedPlan | None = None

    def plan(
        self, rows: Integers, starts: Integers, ends: Integers, shared: SharedPlan | None, room: int
    ) -> Integers:
        """The jobs of a step with `room` for so many requests. The next call may change them."""
        lengths = ends - starts
        least = max(int(lengths.sum()) // self._spare_jobs, int(lengths.max()) // _MOST_PIECES) + 1
        size = -(-least // self._block) * self._block
        cuts = room, size, rows.tobytes(), starts.tobytes(), ((lengths - 1) // size).tobytes()
        # Most steps are cut as the step before, and only move each request's end.
        if cuts != self._cuts or shared is not self._shared:
            self._jobs = np.zeros((room + self._spare_jobs, OWN_FIELDS), np.int32)
            self._last_jobs = _write_jobs(rows, starts, lengths, shared, size, self._jobs)
            self._cuts, self._shared = cuts, shared
        else:
            self._jobs[self._last_jobs, _END] = ends
        return self._jobs


def _write_jobs(
    rows: Integers,
    starts: Integers,
    lengths: Integers,
    shared: SharedPlan | None,
    size: int,
    out: Integers,
) -> Integers:
    """Also gives the index of each request's last job."""
    owners, offsets, counts = cut(lengths, size)
    first, parts, num_parts = starts[owners] + offsets, np.arange(len(owners)), np.bincount(owners)
    fields = [
        owners, rows[owners], first, first + counts,
        parts, parts - offsets // size, num_parts[owners],
    ]  # fmt: skip
    if shared:
        fields += [shared.first_part[owners], shared.num_parts[owners]]
    order = np.argsort(-counts)
    out[: len(owners), : len(fields)] = np.array(fields).T[order]
    places = np.empty_like(order)
    places[order] = parts
    return np.asarray(places[num_parts.cumsum() - 1])
