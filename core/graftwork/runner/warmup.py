"""Made-up steps that run while no request does: to measure memory, compile and record.

They all take over row 0 and fill it with the padding page, so they write no real KV. The row's
recurrent state is spoilt, and reset for its next request.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from tqdm import tqdm

from graftwork.runner.runner import Runner
from graftwork.runner.sampling.logprobs import ROWS_AT_ONCE
from graftwork.scheduler.plan import Admission, Chunk, StepPlan
from graftwork.transport.messages import LogprobSpec, PoolingSpec, SamplingSpec

_SAMPLING_MODES = (
    SamplingSpec(),
    SamplingSpec(temperature=1.0),
    SamplingSpec(temperature=1.0, top_p=0.5),
)


@dataclass
class Warmup:
    runner: Runner
    max_requests: int
    max_prompt_tokens: int
    context_length: int

    def rehearse(self) -> None:
        """Run the step that needs the most memory."""
        chunks = self._chunks(self.max_prompt_tokens)
        if self.runner.pooling:
            self._run(self._plan(0, chunks=chunks))
            return
        chunks[0].score_ids = [0] * min(ROWS_AT_ONCE, chunks[0].num_tokens)
        plan = self._plan(self.max_requests - len(chunks), chunks=chunks, mode=-1)
        plan.admissions[0].logprobs = LogprobSpec(num_top=1)
        with self.runner.images.at_most_memory() if self.runner.images else nullcontext():
            self._run(plan)

    def record(self, show_progress: bool) -> None:
        if not (recorder := self.runner.platform.recorder) or not self.runner.model.recordable:
            return
        max_tokens = self.max_prompt_tokens + (0 if self.runner.pooling else self.max_requests)
        self.runner.replayer.start(recorder, self.max_requests, max_tokens)
        if recorder.on_demand:
            return
        plans = list(self._recorded_plans())
        for plan in tqdm(plans, "Recording steps", disable=not (show_progress and plans)):
            self._run(plan)
        if self.runner.drafter:
            self.runner.drafter.rehearse()

    def _recorded_plans(self) -> Iterator[StepPlan]:
        """Largest first, so that the smaller ones fit into its memory."""
        replayer = self.runner.replayer
        for size in reversed(replayer.mixed_sizes):
            chunks = self._chunks(min(size, self.max_prompt_tokens))
            decoding = min(max(size - self.max_prompt_tokens, 0), self.max_requests - len(chunks))
            yield self._plan(decoding, chunks=chunks)
        for size in () if self.runner.pooling else reversed(replayer.decode_sizes):
            yield self._plan(size, mode=2)
            yield self._plan(size, mode=1)
            # Enough in common that a backend will find it worth sharing.
            shared = max(2048, 32768 // size) if self.runner.attention.finds_prefixes else 0
            yield self._plan(size, min(shared, self.context_length - 1))

    def _chunks(self, num_tokens: int) -> list[Chunk]:
        starts = range(0, num_tokens, self.context_length)[: self.max_requests]
        lengths = (min(self.context_length, num_tokens - start) for start in starts)
        return [
            Chunk(0, 0, bytes(4 * length), samples=not self.runner.pooling) for length in lengths
        ]

    def _plan(
        self, num_decoding: int, position: int = 0, chunks: list[Chunk] | None = None, mode: int = 0
    ) -> StepPlan:
        main, *sliding = self.runner.tables.pages
        pages = [0] * main.host.shape[1]
        admission = Admission(0, pages, _SAMPLING_MODES[mode], None, [])
        if self.runner.pooling and chunks:
            admission.pooling = PoolingSpec(length=chunks[0].num_tokens)
        plan = StepPlan([0] * num_decoding, [position] * num_decoding, chunks or [], [admission])
        if sliding:
            plan.sliding_pages = [(0, index, 0) for index in range(len(pages))]
        return plan

    def _run(self, plan: StepPlan) -> None:
        """With an adapter and without, if there can be any: each has a recording of its own."""
        for slot in (0, -1) if self.runner.adapters else (-1,):
            plan.admissions[0].adapter_slot = slot
            step = self.runner.launch(plan)
            self.runner.sample(step)
            self.runner.collect(step)
