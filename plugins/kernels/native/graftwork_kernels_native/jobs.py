"""Cuts a step's attention into the jobs that `c/ops.h` describes."""

import math
from dataclasses import dataclass, field

from graftwork.api import AttentionBatch, AttentionSpec

_Span = tuple[int, int, list[int]]
"""Positions from and to, and the tokens that read them."""

_DIRECT = -1
_MEMBERS_IN_A_JOB = 32
_FEWEST_KEYS_IN_A_JOB = 16
# With more heads to a KV head, even one token's queries fill the lanes of a vector.
_MOST_SHARING_ALONE = 8


@dataclass
class Jobs:
    """The fields of each struct, one struct after another."""

    jobs: list[int] = field(default_factory=list)
    lone_jobs: list[int] = field(default_factory=list)
    members: list[int] = field(default_factory=list)
    merges: list[int] = field(default_factory=list)
    num_parts: int = 0


def prefill_jobs(batch: AttentionBatch) -> Jobs:
    """A job for each run of tokens, the longest first."""
    planned, jobs, token = Jobs(), [], 0
    for row, count, end in zip(
        batch.rows.tolist(), batch.query_lens.tolist(), batch.kv_lens.tolist(), strict=True
    ):
        for start in range(end - count, end, _MEMBERS_IN_A_JOB):
            positions = range(start, min(start + _MEMBERS_IN_A_JOB, end))
            jobs.append((row, 0, positions.stop, token, len(positions)))
            for position in positions:
                planned.members += token, position, _DIRECT
                token += 1
    for job in sorted(jobs, key=lambda job: -job[2]):
        planned.jobs += job
    return planned


def decode_jobs(batch: AttentionBatch, spec: AttentionSpec, threads: int) -> Jobs:
    """A shared prefix is read once for many members. Long spans are cut to keep threads busy."""
    rows, ends = batch.rows.tolist(), batch.kv_lens.tolist()
    starts = [max(end - spec.window, 0) if spec.window else 0 for end in ends]
    spans: list[_Span] = []
    for prefix in () if spec.window else batch.shared:
        tokens = prefix.members.tolist()
        for first in range(0, len(tokens), _MEMBERS_IN_A_JOB):
            spans.append((prefix.start, prefix.end, tokens[first : first + _MEMBERS_IN_A_JOB]))
        for token in tokens:
            starts[token] = prefix.end
    spans += ((start, ends[token], [token]) for token, start in enumerate(starts))
    if threads > 1:
        spans = _cut(spans, threads)

    planned, counts = Jobs(), [0] * len(rows)
    for _, _, tokens in spans:
        for token in tokens:
            counts[token] += 1
    next_parts = []
    for token, count in enumerate(counts):
        next_parts.append(planned.num_parts if count > 1 else _DIRECT)
        if count > 1:
            planned.merges += token, planned.num_parts, count
            planned.num_parts += count
    suits_lone = spec.num_heads <= _MOST_SHARING_ALONE * spec.num_kv_heads
    for start, end, tokens in spans:
        jobs = planned.lone_jobs if suits_lone and len(tokens) == 1 else planned.jobs
        jobs += rows[tokens[0]], start, end, len(planned.members) // 3, len(tokens)
        for token in tokens:
            planned.members += token, ends[token] - 1, next_parts[token]
            next_parts[token] += 1
    return planned


def _cut(spans: list[_Span], threads: int) -> list[_Span]:
    """Into pieces that are no more than a thread's share of the work, the largest first."""
    share = sum((end - start) * len(tokens) for start, end, tokens in spans) / threads
    pieces = []
    for start, end, tokens in spans:
        length = math.ceil(share / len(tokens) / _FEWEST_KEYS_IN_A_JOB) * _FEWEST_KEYS_IN_A_JOB
        pieces += [(at, min(at + length, end), tokens) for at in range(start, end, length)]
    return sorted(pieces, key=lambda piece: (piece[0] - piece[1]) * len(piece[2]))
