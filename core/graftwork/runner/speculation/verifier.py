"""Checks drafts, as further one-token queries on their requests' rows.

A step with drafts is thus a decode step of a larger size, and replays that size's recording.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from graftwork.api import Download, DraftRequest, Drafts, Proposer
from graftwork.runner.runner import LaunchedStep, Runner
from graftwork.runner.sampling.stage import Draw
from graftwork.runner.speculation.leniency import Leniency
from graftwork.scheduler.plan import DraftGrant, DraftRun, StepPlan, StepResult
from graftwork.transport.messages import SamplingSpec


@dataclass
class _Chain:
    queries: list[int]
    """Indices in the step: the request's own token, then its drafts."""
    stop_ids: frozenset[int]
    num_accepted: int = 0

    @property
    def last(self) -> int:
        return self.queries[self.num_accepted]


@dataclass
class _Check:
    plan: StepPlan
    """With the drafts."""
    chains: list[_Chain]
    """One for each grant."""
    num_free: int
    """The leading queries, whose draws depend on no other draw of this step."""
    drafts: Download | list[int]
    guesses: dict[int, int] = field(default_factory=dict)
    """By query, the draft that follows it."""

    def read_drafts(self) -> None:
        if isinstance(self.drafts, Download):
            self.drafts = self.drafts.wait().tolist()
        drafts, first = self.drafts, len(self.plan.rows) - self.plan.num_drafts
        self.guesses = {
            query: drafts[following - first]
            for chain in self.chains
            for query, following in zip(chain.queries, chain.queries[1:], strict=False)
        }


class Verifier:
    """Stands in for the runner's stages.

    Penalties, grammars and logit processors follow each token on the host. So a request that has
    any is sampled a position at a time, each once the draft before it is accepted. They get the
    same calls as without drafts, and nothing has to be undone.
    """

    def __init__(self, runner: Runner, proposer: Proposer, leniency: Leniency | None) -> None:
        self._runner = runner
        self.launch_target: Callable[[StepPlan], LaunchedStep] = runner.launch
        """Takes the plan with its drafts."""
        self._platform = runner.platform
        self._sampling = runner.sampling
        self._proposer = proposer
        self._leniency = leniency
        self._last_id = runner.sampling.logits.shape[1] - 1
        self._specs: dict[int, SamplingSpec] = {}
        """By row, as are the tokens."""
        self._token_ids: dict[int, array[int]] = {}
        self._check: _Check | None = None

    def launch(self, plan: StepPlan) -> LaunchedStep:
        self._check = None
        for admission in plan.admissions:
            self._specs[admission.row] = admission.sampling
            self._token_ids[admission.row] = array("i")
        if self._runner.drafter:
            self._runner.drafter.forget_reused_pages(plan)
        if plan.drafts:
            self._runner.tables.update(plan)  # A draft model writes to the new pages too.
            self._check = self._draft(replace(plan, new_pages=[], sliding_pages=[]))
        return self.launch_target(self._check.plan if self._check else plan)

    def sample(self, step: LaunchedStep) -> None:
        if not (check := self._check):
            self._runner.sample(step)
            return
        queries = range(check.num_free)
        if len(queries) < len(check.plan.rows):
            self._sampling.prepare(_only(check.plan, queries))
        step.draw = self._draw(check, queries)

    def collect(self, step: LaunchedStep) -> StepResult:
        if not (check := self._check):
            return self._runner.collect(step)
        check.read_drafts()
        result = self._runner.collect(step)
        drawn, chains = dict(enumerate(result.token_ids)), check.chains
        while chains := [chain for chain in chains if _advance(chain, check, drawn, result)]:
            self._draw_again(check, [chain.last for chain in chains], drawn, result)
        return self._fold(check, drawn, result)

    def _draft(self, plan: StepPlan) -> _Check:
        rows, positions = plan.rows.copy(), plan.positions.copy()
        is_free = {g.index: not self._sampling.follows_tokens(rows[g.index]) for g in plan.drafts}
        grants = sorted(plan.drafts, key=lambda grant: not is_free[grant.index])
        drafts = self._proposer.propose([self._request(rows[g.index], g) for g in grants])
        _check_counts(drafts, grants)
        chains, num_free = {}, len(rows)
        for grant, count in zip(grants, drafts.counts, strict=True):
            row, position = rows[grant.index], positions[grant.index]
            queries = [grant.index, *range(len(rows), len(rows) + count)]
            chains[grant.index] = _Chain(queries, self._specs[row].stop_token_ids)
            rows += [row] * count
            positions += range(position + 1, position + 1 + count)
            num_free += count * is_free[grant.index]
        staged = self._stage(drafts.token_ids)
        count = len(drafts.token_ids)
        token_ids = plan.token_ids + (staged if isinstance(staged, list) else [-1] * count)
        return _Check(
            replace(plan, rows=rows, positions=positions, token_ids=token_ids, num_drafts=count),
            [chains[grant.index] for grant in plan.drafts],
            num_free,
            staged,
        )

    def _request(self, row: int, grant: DraftGrant) -> DraftRequest:
        token_ids = self._token_ids[row]
        token_ids[grant.start :] = array("i", grant.token_ids)
        return DraftRequest(row=row, token_ids=token_ids, max_drafts=grant.limit)

    def _stage(self, token_ids: Sequence[int] | Tensor) -> Download | list[int]:
        """An id out of range would fail the whole step, so it becomes just a poor guess."""
        if not (isinstance(token_ids, Tensor) and len(token_ids)):
            return [min(max(int(token_id), 0), self._last_id) for token_id in token_ids]
        staged = self._runner.inputs.drafts[: len(token_ids)]
        return self._platform.download(staged.copy_(token_ids).clamp_(0, self._last_id))

    def _draw(self, check: _Check, queries: Sequence[int]) -> Draw | None:
        if not self._leniency:
            return self._sampling.launch()
        check.read_drafts()
        specs = [self._specs[check.plan.rows[query]] for query in queries]
        positions = [check.plan.positions[query] for query in queries]
        guesses = [check.guesses.get(query) for query in queries]
        return self._sampling.launch(self._leniency.amender(specs, positions, guesses))

    def _draw_again(
        self, check: _Check, queries: list[int], drawn: dict[int, int], result: StepResult
    ) -> None:
        """These queries lie behind the free ones, whose logits are no longer needed."""
        logits, part = self._sampling.logits, StepResult()
        logits[: len(queries)] = logits.index_select(0, self._platform.upload(np.array(queries)))
        self._sampling.prepare(_only(check.plan, queries))
        draw = self._draw(check, queries)
        assert draw
        self._sampling.collect(draw, part)
        drawn.update(zip(queries, part.token_ids, strict=True))
        result.logprobs.update((queries[i], scores) for i, scores in part.logprobs.items())
        result.failures.update((queries[i], ending) for i, ending in part.failures.items())

    def _fold(self, check: _Check, drawn: dict[int, int], result: StepResult) -> StepResult:
        """Give each request's place the token that ends its run, and drop the drafts' places."""
        plan, logprobs, states = check.plan, result.logprobs, result.hidden_states
        for chain in check.chains:
            own, last, accepted = chain.queries[0], chain.last, chain.queries[: chain.num_accepted]
            scores = [logprobs[query] for query in accepted] if own in logprobs else []
            result.runs.append(
                DraftRun(len(chain.queries) - 1, [drawn[query] for query in accepted], scores)
            )
            result.token_ids[own] = drawn[last]
            if own in logprobs:
                logprobs[own] = logprobs[last]
            if own in states:
                states[own] = [states[query][0] for query in (*accepted, last)]
            if last in result.failures:
                result.failures[own] = result.failures[last]
        count = len(plan.rows) - plan.num_drafts
        del result.token_ids[count:]
        for by_query in (logprobs, states, result.failures):
            for query in [query for query in by_query if query >= count]:
                del by_query[query]
        return result


def _advance(chain: _Chain, check: _Check, drawn: dict[int, int], result: StepResult) -> bool:
    """Accept what has been drawn as guessed, and tell whether the chain needs another draw."""
    while (query := chain.last) in drawn:
        token_id = drawn[query]
        ends = token_id in chain.stop_ids or query in result.failures
        if ends or token_id != check.guesses.get(query):
            return False
        chain.num_accepted += 1
    return True


def _only(plan: StepPlan, queries: Sequence[int]) -> StepPlan:
    return StepPlan([plan.rows[i] for i in queries], [plan.positions[i] for i in queries])


def _check_counts(drafts: Drafts, grants: Sequence[DraftGrant]) -> None:
    counts, limits = list(drafts.counts), [grant.limit for grant in grants]
    fits = len(counts) == len(limits) and sum(counts) == len(drafts.token_ids)
    if not (fits and all(0 <= n <= limit for n, limit in zip(counts, limits, strict=True))):
        raise ValueError(
            f"The proposer gave {len(drafts.token_ids)} drafts in chains of {counts}, where at "
            f"most {limits} were asked for."
        )
