"""The real scheduler, driving a runner whose model is a hash of the KV that it reads.

The model has two layers. The first stores a hash of a token, its position and its namespace; the
second, a hash of the first layer's slots so far. So a page that is stale, shared too early or
overwritten changes the output. With a window, a third layer in the sliding pool stores what the
second does, and must agree with it wherever a token can see.
"""

from array import array
from collections import Counter, deque
from dataclasses import dataclass, field

import msgspec

from graftwork.api import CacheContext, DraftPolicyContext, PolicyContext
from graftwork.registry import Setup
from graftwork.scheduler import PagePool, Scheduler, SchedulerConfig, SlidingPool
from graftwork.scheduler.plan import DraftRun, StepPlan, StepResult
from graftwork.transport.messages import (
    Ending,
    LogprobSpec,
    RequestSpec,
    SamplingSpec,
    TokenLogprobs,
)
from graftwork_speculative_lengths.policies import AdaptiveLength, FixedLength

VOCAB_SIZE = 1000
GARBAGE = -1


def hidden_state(slots, position):
    return hash(tuple(slots[: position + 1]))


def score(state, token_id):
    return TokenLogprobs(-float(hash((state, token_id)) % 1_000_003), [], [])


@dataclass
class Outcome:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    ending: Ending | None = None
    cached_tokens: int = 0
    num_retractions: int = 0


def run_alone(spec):
    """What the model gives for `spec` with no pages, batches or scheduler."""
    first, second = [], []

    def feed(token_id):
        first.append(hash((spec.sampling.seed, len(first), token_id)))
        second.append(hash(tuple(first)))
        return hash(tuple(second))

    prompt = array("i", spec.token_ids)
    states = [feed(token_id) for token_id in prompt]
    outcome, state = Outcome(ending=Ending("length")), states[-1]
    if spec.logprobs and spec.logprobs.prompt_start is not None:
        scored = range(spec.logprobs.prompt_start, len(prompt) - 1)
        outcome.prompt_logprobs = [score(states[at], prompt[at + 1]) for at in scored]
    for _ in range(spec.max_new_tokens):
        token_id = state % VOCAB_SIZE
        outcome.token_ids.append(token_id)
        if spec.logprobs:
            outcome.logprobs.append(score(state, token_id))
        if token_id in spec.sampling.stop_token_ids:
            outcome.ending = Ending("stop")
            break
        state = feed(token_id)
    return outcome


@dataclass
class Row:
    pages: list
    namespace: int
    wants_logprobs: bool
    last_token: int | None = None


class SlidingLayer:
    def __init__(self, num_pages, page_size, window):
        self.page_size = page_size
        self.window = window
        self.blank = num_pages + 1
        self.table = {}
        self.values = {}

    def update(self, plan):
        cells = {(row, index): page for row, index, page in plan.sliding_pages}
        assert len(cells) == len(plan.sliding_pages), "The order of a table's edits matters."
        self.table |= cells

    def write(self, row, start, values):
        for position, value in enumerate(values, start):
            assert self._slot(row, position)[0] != self.blank
            self.values[self._slot(row, position)] = value

    def check(self, row, start, expected):
        for position in range(max(start - self.window + 1, 0), len(expected)):
            assert self.values[self._slot(row, position)] == expected[position]

    def _slot(self, row, position):
        return self.table[row, position // self.page_size], position % self.page_size


class HashRunner:
    """Knows only what the plans tell it."""

    def __init__(self, num_pages, page_size, sliding=None):
        self.page_size = page_size
        self.sliding = sliding
        self.rows = {}
        self.first = [GARBAGE] * (num_pages + 1) * page_size
        self.second = self.first.copy()

    def run(self, plan):
        self._update_rows(plan)
        spans = self._spans(plan)
        written = [
            slot for row, start, ids in spans for slot in self._slots(row, start + len(ids))[start:]
        ]
        assert len(set(written)) == len(written), "Two tokens of a step share a slot."
        # Each layer writes for the whole batch before any row reads it.
        for row, start, ids in spans:
            slots = self._slots(row, start + len(ids))
            for position, token_id in enumerate(ids, start):
                self.first[slots[position]] = hash((row.namespace, position, token_id))
        for row, start, ids in spans:
            slots = self._slots(row, start + len(ids))
            seen = [self.first[slot] for slot in slots]
            for position in range(start, len(slots)):
                self.second[slots[position]] = hidden_state(seen, position)
        for number, start, states in self._sliding_spans(plan):
            self.sliding.write(number, start, states[start:])
        for span in self._sliding_spans(plan):
            self.sliding.check(*span)
        return self._sample(plan, spans)

    def crash(self, plan):
        """Leave rubbish wherever `plan` would have written."""
        self._update_rows(plan)
        for row, start, ids in self._spans(plan):
            for slot in self._slots(row, start + len(ids))[start:]:
                self.first[slot] = self.second[slot] = GARBAGE
        for number, start, states in self._sliding_spans(plan):
            self.sliding.write(number, start, states[start:])

    def _sliding_spans(self, plan):
        if self.sliding:
            numbers = [*plan.rows, *(chunk.row for chunk in plan.chunks)]
            for number, (row, start, ids) in zip(numbers, self._spans(plan), strict=True):
                yield number, start, [self.second[s] for s in self._slots(row, start + len(ids))]

    def _update_rows(self, plan):
        if self.sliding:
            self.sliding.update(plan)
        for new in plan.admissions:
            self.rows[new.row] = Row(list(new.pages), new.sampling.seed, new.logprobs is not None)
        for row, index, page in plan.new_pages:
            assert index == len(self.rows[row].pages)
            self.rows[row].pages.append(page)

    def _spans(self, plan):
        used = [*plan.rows, *(chunk.row for chunk in plan.chunks)]
        assert len(set(used)) == len(used), "A row appears twice in a step."
        spans = [
            (self.rows[row], position, [self.rows[row].last_token])
            for row, position in zip(plan.rows, plan.positions, strict=True)
        ]
        return spans + [(self.rows[c.row], c.start, array("i", c.token_ids)) for c in plan.chunks]

    def _slots(self, row, length):
        size = self.page_size
        return [row.pages[at // size] * size + at % size for at in range(length)]

    def _sample(self, plan, spans):
        result = StepResult()
        for index, (row, start, ids) in enumerate(spans, -len(plan.rows)):
            seen = [self.second[slot] for slot in self._slots(row, start + len(ids))]
            chunk = plan.chunks[index] if index >= 0 else None
            if chunk and chunk.score_ids:
                result.prompt_logprobs[index] = [
                    score(hidden_state(seen, position), token_id)
                    for position, token_id in enumerate(chunk.score_ids, start + chunk.score_offset)
                ]
            if chunk is None or chunk.samples:
                state = hash(tuple(seen))
                row.last_token = state % VOCAB_SIZE
                if row.wants_logprobs:
                    result.logprobs[len(result.token_ids)] = score(state, row.last_token)
                result.token_ids.append(row.last_token)
        return result


class DraftingRunner(HashRunner):
    """Also verifies drafts, each right with some chance, and leaves rubbish after the last."""

    def __init__(self, *arguments, rng):
        super().__init__(*arguments)
        self.rng = rng
        self.events = Counter()
        self.told, self.stops = {}, {}

    def run(self, plan):
        for new in plan.admissions:
            self.told[new.row], self.stops[new.row] = array("i"), new.sampling.stop_token_ids
        result = super().run(plan)
        for grant in plan.drafts:
            result.runs.append(self._verify(plan, grant, result))
        return result

    def _verify(self, plan, grant, result):
        index, number = grant.index, plan.rows[grant.index]
        row, told, start = self.rows[number], self.told[number], plan.positions[index]
        assert grant.start == len(told)
        told.frombytes(grant.token_ids)
        written = [self.first[slot] for slot in self._slots(row, start + 1)]
        assert written == [hash((row.namespace, *pair)) for pair in enumerate(told)]
        run = DraftRun(self.rng.randint(0, grant.limit), [], [])
        for position in range(start + 1, start + 1 + run.num_drafted):
            if row.last_token in self.stops[number] or self.rng.random() < 0.25:
                self._spoil(number, position, start + 1 + grant.limit)
                self.events["rejected"] += 1
                break
            self.events["accepted"] += 1
            run.token_ids.append(row.last_token)
            run.logprobs += [result.logprobs[index]] if row.wants_logprobs else []
            following = super().run(StepPlan([number], [position]))
            result.token_ids[index] = row.last_token
            if row.wants_logprobs:
                result.logprobs[index] = following.logprobs[0]
        return run

    def _spoil(self, number, start, end):
        for slot in self._slots(self.rows[number], end)[start:]:
            self.first[slot] = self.second[slot] = GARBAGE
        if self.sliding:
            self.sliding.write(number, start, [GARBAGE] * (end - start))

    def _update_rows(self, plan):
        for row, index, _ in plan.new_pages:
            del self.rows[row].pages[index:]  # Pages for rejected drafts are taken back.
        super()._update_rows(plan)


class Simulation:
    """A step loop with up to `depth` steps launched. It audits the pages after every move.

    `options` are engine keywords that choose the providers; `config` is the scheduler's. `sliding`
    is the number of pages and the window of a sliding pool.
    """

    def __init__(self, *, num_pages=256, page_size=1, depth=1, options=(), sliding=None, **config):
        self.config = SchedulerConfig(**{"max_running_requests": 8, "prompt_budget": 512, **config})
        self.depth = depth
        shape = sliding and (sliding[0], page_size, sliding[1])
        self.runner = HashRunner(num_pages, page_size, shape and SlidingLayer(*shape))
        self.launched = deque()
        self._sliding_table = {}
        self.plans = []
        self.specs = {}
        self.outcomes = {}
        self.ended = []
        self.events = Counter()
        setup = Setup({"device": "cpu", **dict(options)})
        self.pool = PagePool(
            num_pages,
            page_size,
            lambda in_use: self._build_cache(setup, in_use),
            shape and SlidingPool(*shape),
        )
        context = PolicyContext(page_size=page_size, seed=0, cached_pages=self.pool.cached_prefix)
        self.policy = setup.build(setup.choose("policy"), context)
        # Neither this nor the cache can be built twice, so no failure of theirs is hidden.
        self.scheduler = Scheduler(self.config, self.pool, [self.policy].pop)

    def draft(self, rng, length, max_queries, lookahead):
        plain = self.runner
        shape = self.pool.num_pages, plain.page_size, plain.sliding
        self.runner = DraftingRunner(*shape, rng=rng)
        self.runner.events = self.events
        self.scheduler.draft(length, max_queries, lookahead)

    def submit(self, prompt, max_new_tokens, *, namespace=0, stops=(), score_from=None, **fields):
        if score_from is not None:
            fields["logprobs"] = LogprobSpec(prompt_start=score_from)
        spec = RequestSpec(
            id=str(len(self.specs)),
            token_ids=array("i", prompt).tobytes(),
            max_new_tokens=max_new_tokens,
            # The seed is how the runner learns the namespace, which colours the KV.
            sampling=SamplingSpec(seed=namespace, stop_token_ids=frozenset(stops)),
            cache_namespace=str(namespace),
            **fields,
        )
        self.specs[spec.id], self.outcomes[spec.id] = spec, Outcome()
        self.scheduler.add(spec)
        return spec.id

    def abort(self, request_id):
        self.scheduler.abort(request_id)
        self._collect()

    def step(self, count=1):
        for _ in range(count):
            if plan := self.scheduler.plan():
                self._launch(plan)
            if self.launched and (plan is None or len(self.launched) == self.depth):
                self.scheduler.commit(self.runner.run(self.launched.popleft()))
            self._collect()

    def fail(self):
        """Lose the launched steps and one more."""
        if plan := self.scheduler.plan():
            self._launch(plan)
        if self.launched:
            while self.launched:
                self.runner.crash(self.launched.popleft())
            self.scheduler.fail("The step failed.")
        self._collect()

    def finish(self, max_steps=5000):
        """Run until idle, then check every result and that every page comes back."""
        for _ in range(max_steps):
            if self.scheduler.idle:
                break
            self.step()
        assert self.scheduler.idle, f"Stuck: {self.scheduler.state()}"
        assert sorted(self.ended) == sorted(self.specs)
        for request_id, spec in self.specs.items():
            _compare(self.outcomes[request_id], spec)
        assert self.scheduler.state()["num_used_pages"] == 0
        assert self.scheduler.flush_cache()
        assert sorted(self.pool._free) == list(range(1, self.pool.num_pages + 1))
        if sliding := self.pool.sliding:
            assert sorted(sliding._free) == list(range(1, sliding.num_pages + 1))

    @property
    def num_chunk_tokens(self):
        return sum(chunk.num_tokens for plan in self.plans for chunk in plan.chunks)

    def _build_cache(self, setup, in_use):
        assert not hasattr(self, "pool"), "The cache has failed."
        context = CacheContext(page_size=self.runner.page_size, in_use=in_use)
        cache = setup.build(setup.choose("cache"), context)
        evict = cache.evict

        def counted_evict(count):
            pages = evict(count)
            self.events["evicted pages"] += len(pages)
            return pages

        cache.evict = counted_evict
        return cache

    def _launch(self, plan):
        plan = msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=StepPlan)
        config = self.config
        assert plan.rows or plan.chunks
        assert not (plan.drafts and plan.chunks)
        assert not (self.launched and (plan.drafts or self.launched[-1].drafts))
        assert config.mixed or not (plan.rows and plan.chunks)
        assert all(0 <= new.row < config.max_running_requests for new in plan.admissions)
        if config.chunked or len(plan.chunks) > 1:
            assert sum(chunk.num_tokens for chunk in plan.chunks) <= config.prompt_budget
        if self.pool.sliding:
            self._check_sliding_table(plan)
        self.launched.append(plan)
        self.plans.append(plan)

    def _check_sliding_table(self, plan):
        """Up to a request's length, its row names the blank page or one that it holds."""
        self._sliding_table |= {(row, index): page for row, index, page in plan.sliding_pages}
        for request in self.scheduler._running.values():
            row = [self._sliding_table[request.row, i] for i in range(len(request.sliding_pages))]
            assert row == request.sliding_pages

    def _collect(self):
        for progress in self.scheduler.take_progress():
            outcome = self.outcomes[progress.id]
            assert outcome.ending is None, "A request reported after its end."
            outcome.token_ids += progress.token_ids
            outcome.logprobs += progress.logprobs
            outcome.prompt_logprobs += progress.prompt_logprobs
            outcome.cached_tokens = progress.cached_tokens
            outcome.num_retractions = progress.num_retractions
            outcome.ending = progress.ending
            if progress.ending:
                self.ended.append(progress.id)
        self._audit()

    def _audit(self):
        scheduler, pool = self.scheduler, self.pool
        holders = set(scheduler._running.values())
        for step in scheduler._steps:
            assert all(request.pages for request in step.decoding + step.reading)
            holders.update(step.decoding, step.reading)
        users = Counter(page for request in holders for page in request.pages)
        assert users == {page: count for page, count in enumerate(pool._users) if count}
        idle = [page for page, indexed in enumerate(pool._indexed) if indexed and page not in users]
        assert len(idle) == pool.num_idle
        assert sorted([*users, *idle, *pool._free]) == list(range(1, pool.num_pages + 1))
        rows = [*(request.row for request in holders), *scheduler._admitter.free_rows]
        assert sorted(rows) == list(range(self.config.max_running_requests))
        if pool.sliding:
            self._audit_sliding(pool.sliding, holders)

    def _audit_sliding(self, pool, holders):
        users = Counter(page for request in holders for page in request.sliding_pages)
        del users[pool.blank]
        assert users == {page: count for page, count in enumerate(pool._users) if count}
        assert sorted([*users, *pool._idle, *pool._free]) == list(range(1, pool.num_pages + 1))
        assert {page: anchor for anchor, page in pool._tied.items()} == pool._anchors
        assert set(pool._idle) == pool._anchors.keys() - users.keys()
        assert pool._tied.keys().isdisjoint(self.pool._free)
        size, window = self.pool.page_size, self.runner.sliding.window
        oldest = {}
        for step in reversed(self.scheduler._steps):
            oldest |= zip(step.decoding, step.plan.positions, strict=True)
            oldest |= zip(step.reading, (chunk.start for chunk in step.plan.chunks), strict=True)
        for request in holders:
            # It holds all that its launched steps read, and at most one page before that.
            first = max(oldest.get(request, request.num_computed) - window + 1, 0) // size
            assert pool.blank not in request.sliding_pages[first:]
            assert set(request.sliding_pages[: max(first - 1, 0)]) <= {pool.blank}


class PipelineSimulation(Simulation):
    """Moves as the step loop does with several stages. A `depth` of 2 is overlap."""

    def fill_stages(self, count):
        self._micro_batches = self.scheduler.fill_stages(count)
        self._lead, self.ahead, self._result = count - 1, deque(), None

    def step(self, count=1):
        for _ in range(count):
            if plan := self.scheduler.plan():
                undrawn = {row for one in self.ahead for row in one.rows}
                undrawn |= {c.row for one in self.ahead for c in one.chunks if c.samples}
                assert undrawn.isdisjoint(plan.rows), "The first stage would read an old token."
                self._launch(plan)
                self.ahead.append(self.launched[-1])
                self.events["full pipelines"] += len(self.ahead) > self._lead
            if is_due := len(self.ahead) > (self._lead if plan else 0):
                self._micro_batches.launched()
            self._commit()
            if is_due:
                self._result = self.runner.run(self.ahead.popleft())
            if self.depth == 1:
                self._commit()
            self._collect()

    def fail(self):
        """A pipeline doesn't outlive a failed step."""

    def _commit(self):
        if self._result:
            self.launched.popleft()
            self.scheduler.commit(self._result)
            self._result = None


def _compare(outcome, spec):
    expected = run_alone(spec)
    assert outcome.cached_tokens < len(spec.token_ids) // 4
    if outcome.ending.reason in ("abort", "error"):
        del expected.token_ids[len(outcome.token_ids) :]
        del expected.logprobs[len(outcome.token_ids) :]
        if not outcome.token_ids:
            del expected.prompt_logprobs[len(outcome.prompt_logprobs) :]
    else:
        assert outcome.ending == expected.ending
    assert outcome.token_ids == expected.token_ids
    assert outcome.logprobs == expected.logprobs
    assert outcome.prompt_logprobs == expected.prompt_logprobs


def fixed_length(most):
    return FixedLength(DraftPolicyContext(max_drafts=most))


def adaptive_length(most):
    return AdaptiveLength(DraftPolicyContext(max_drafts=most))
