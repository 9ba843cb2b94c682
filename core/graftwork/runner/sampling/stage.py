"""From a step's logits to its next tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graftwork.api import Download, Platform, Sampler, SamplingBatch
from graftwork.runner.grammars.masks import Masks
from graftwork.runner.replay import Replayer, bucket
from graftwork.runner.rows import RowTables
from graftwork.runner.sampling.logprobs import ROWS_AT_ONCE, Scores
from graftwork.runner.sampling.penalties import Penalties
from graftwork.runner.sampling.processors import Processors, Verdicts
from graftwork.scheduler.plan import StepPlan, StepResult
from graftwork.transport.messages import LogprobSpec


@dataclass
class Draw:
    """Sampling that has been launched."""

    rows: list[int]
    token_ids: Download
    scores: list[tuple[list[int], Scores]]
    """With the indices in `rows` that each covers."""
    verdicts: Verdicts | None


class SamplingStage:
    def __init__(
        self,
        platform: Platform,
        sampler: Sampler,
        recordable: bool,
        tables: RowTables,
        last_tokens: Tensor,
        replayer: Replayer,
        masks: Masks,
        processors: Processors,
    ) -> None:
        self._platform = platform
        self.sampler = sampler
        self.recordable = recordable
        self._tables = tables
        self._last_tokens = last_tokens
        self._replayer = replayer
        self._penalties = Penalties(platform)
        self.masks = masks
        self._processors = processors
        self.logprob_specs: dict[int, LogprobSpec] = {}
        """By row."""
        shape = (tables.spare_row, sampler.context.vocab_size)
        self.logits = torch.empty(shape, dtype=torch.float32, device=platform.device)
        """The forward pass fills the leading rows."""
        self._staged = last_tokens.new_zeros(2, (tables.spare_row + 3) // 4 * 4)
        self._rows: list[int] = []

    def prepare(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._penalties.admit(admission)
            self.masks.admit(admission)
            self._processors.admit(admission)
            self.logprob_specs.pop(admission.row, None)
            if admission.logprobs is not None:
                self.logprob_specs[admission.row] = admission.logprobs
        finished = [chunk for chunk in plan.chunks if chunk.samples]
        self._rows = plan.rows + [chunk.row for chunk in finished]
        if not (count := len(self._rows)):
            return
        staged = np.full(self._staged.shape, self._tables.spare_row, np.int32)
        rows, positions = staged[:, :count]
        rows[:] = self._rows
        positions[:] = plan.positions + [chunk.start + chunk.num_tokens - 1 for chunk in finished]
        positions += 1
        self._platform.upload(staged, self._staged)
        self._any_random = bool(self._tables.temperature[rows].any())
        self._any_filtered = self._any_random and bool(self._tables.filtered[rows].any())

    def follows_tokens(self, row: int) -> bool:
        """Whether the host must know the row's last token before its next can be drawn."""
        return row in self._penalties or row in self.masks or row in self._processors

    def launch(self, amend: Callable[[Tensor, Tensor], Tensor] | None = None) -> Draw | None:
        """Sample for the prepared plan, whose predecessor must have been collected.

        `amend` takes the logits and the draws, and gives the tokens to report.
        """
        if not (rows := self._rows):
            return None
        self._penalties.apply(self.logits, rows)
        self.masks.apply(self.logits, rows)
        verdicts = self._processors.apply(self.logits, rows)
        size = bucket(self._replayer.decode_sizes, len(rows)) if self.recordable else None
        if size is None:
            token_ids = self._sample(len(rows))
        else:
            key = ("sample", size, self._any_random, self._any_filtered)
            token_ids = self._replayer.run(key, partial(self._sample, size))
        if amend:
            token_ids = amend(self.logits, token_ids)
        return Draw(rows, self._platform.download(token_ids), self._score(token_ids), verdicts)

    def collect(self, draw: Draw, result: StepResult) -> None:
        result.token_ids = draw.token_ids.wait()[: len(draw.rows)].tolist()
        self._penalties.observe(draw.rows, result.token_ids)
        result.failures = self.masks.observe(draw.rows, result.token_ids)
        if draw.verdicts:
            self._processors.observe(draw.rows, result.token_ids)
            result.failures |= draw.verdicts.wait()
        for indices, scores in draw.scores:
            result.logprobs.update(zip(indices, scores.wait(), strict=True))

    def _sample(self, size: int) -> Tensor:
        rows, positions = self._staged[:, :size]
        token_ids = self.sampler.sample(
            SamplingBatch(
                logits=self.logits[:size],
                rows=rows,
                positions=positions,
                tables=self._tables.sampling,
                any_random=self._any_random,
                any_filtered=self._any_filtered,
            )
        )
        self._last_tokens.index_put_((rows,), token_ids)
        return token_ids

    def _score(self, token_ids: Tensor) -> list[tuple[list[int], Scores]]:
        specs, upload = self.logprob_specs, self._platform.upload
        wanted = [i for i, row in enumerate(self._rows) if row in specs] if specs else []
        scored = []
        for start in range(0, len(wanted), ROWS_AT_ONCE):
            indices = wanted[start : start + ROWS_AT_ONCE]
            rows = [self._rows[index] for index in indices]
            temperature = self._tables.temperature[rows]
            divisor = upload(np.where(temperature > 0, temperature, np.float32(1)))
            index = upload(np.array(indices))
            logits = self.logits.index_select(0, index).div_(divisor[:, None])
            drawn = token_ids.index_select(0, index)
            scored.append(
                (indices, Scores(self._platform, logits, drawn, [specs[r] for r in rows]))
            )
        return scored
