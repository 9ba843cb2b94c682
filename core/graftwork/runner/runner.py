"""Runs planned steps on the device."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from graftwork.api import Batch, Download, Model, Platform, WholePrompts
from graftwork.runner.adapters import AdapterStage
from graftwork.runner.attention import AttentionRouter
from graftwork.runner.hidden import HiddenDownload, HiddenStates
from graftwork.runner.images import ImageStage
from graftwork.runner.input_embeds import InputEmbeds
from graftwork.runner.inputs import StepInputs
from graftwork.runner.pooling import PooledDownload, PoolingStage
from graftwork.runner.recurrence import RecurrentStates
from graftwork.runner.replay import Replayer, bucket
from graftwork.runner.rows import RowTables
from graftwork.runner.sampling.logprobs import ROWS_AT_ONCE, Scores
from graftwork.runner.sampling.stage import Draw, SamplingStage
from graftwork.runner.sizing import MAIN
from graftwork.runner.speculation.drafter import Drafter
from graftwork.runner.speculation.taps import Taps
from graftwork.scheduler.plan import StepPlan, StepResult


@dataclass
class LaunchedStep:
    prompt_scores: list[tuple[int, Scores]]
    """With the index of the chunk that each belongs to."""
    hidden_states: HiddenDownload | None
    vectors: PooledDownload | None = None
    draw: Draw | None = None
    marker: Download | None = None
    """Tells when a step that samples nothing has run."""


@dataclass
class Runner:
    """Call `launch`, then `sample`, then `collect`. Only `collect` waits for the device.

    The next `launch` may come before `collect`; the next `sample` may not.
    """

    platform: Platform
    model: Model
    tables: RowTables
    inputs: StepInputs
    attention: AttentionRouter
    sampling: SamplingStage
    replayer: Replayer
    hidden_states: HiddenStates
    input_embeds: InputEmbeds
    pooling: PoolingStage | None = None
    images: ImageStage | None = None
    states: RecurrentStates | None = None
    drafter: Drafter | None = None
    adapters: AdapterStage | None = None
    carried: Tensor | None = None
    """Where the stage before this one puts its result, if there is one."""
    taps: Taps | None = None

    def launch(self, plan: StepPlan) -> LaunchedStep:
        num_tokens = plan.num_tokens
        sizes = self.replayer.mixed_sizes if plan.chunks else self.replayer.decode_sizes
        padded = bucket(sizes, plan.common_size or num_tokens)
        if plan.common_size and padded != plan.common_size:
            padded = None  # A recording holds the size of its exchanges, which is its own.
        size = padded or num_tokens
        self.tables.update(plan)
        self.inputs.write(plan, size)
        if self.images:
            self.images.write(plan, size)
        self.sampling.prepare(plan)
        variant = self.attention.prepare(plan, size)
        if self.states:
            self.states.prepare(plan, size)
        if self.adapters:
            self.adapters.admit(plan)
            variant = variant, self.adapters.select(self.inputs.token_rows, size)
        forward = partial(self._forward if plan.chunks else self._decode, size)
        if self.pooling and (whole_prompts := self.pooling.prepare(plan)):
            forward = partial(self._forward, size, whole_prompts)
        elif plan.chunks and not padded and not self._reads_all_states(plan):
            forward = partial(self._forward, size, wanted=self._wanted(plan))
        if unrecorded := self.input_embeds.wrap(plan, forward):
            hidden = unrecorded()
        else:
            hidden = self.replayer.run((size, variant), forward) if padded else forward()
        scores = self._finish_chunks(plan, hidden) if plan.chunks else []
        if self.adapters:
            self.adapters.deselect()
        vectors = self.pooling.launch(plan, hidden) if self.pooling else None
        return LaunchedStep(scores, self.hidden_states.launch(plan, hidden), vectors)

    def sample(self, step: LaunchedStep) -> None:
        step.draw = self.sampling.launch()
        if step.draw is None:
            step.marker = self.platform.download(self.inputs.last_tokens[:1])

    def collect(self, step: LaunchedStep) -> StepResult:
        result = StepResult()
        if step.draw:
            self.sampling.collect(step.draw, result)
        if step.marker:
            step.marker.wait()
        if step.hidden_states:
            result.hidden_states = step.hidden_states.wait()
        if step.vectors:
            result.vectors = step.vectors.wait()
        for index, scores in step.prompt_scores:
            result.prompt_logprobs.setdefault(index, []).extend(scores.wait())
        return result

    def _reads_all_states(self, plan: StepPlan) -> bool:
        """Or needs them all in place, as adapters and exchanges between ranks do."""
        if self.pooling or self.drafter or self.adapters or self.hidden_states.enabled:
            return True
        exchanges = bool(self.model.context.ranks or plan.common_size)
        return exchanges or any(chunk.score_ids for chunk in plan.chunks)

    def _wanted(self, plan: StepPlan) -> Tensor | None:
        """As many as a decode step could have, so that no kernel is compiled for them alone."""
        tokens = _sampled_tokens(plan) or [0]
        count = bucket(self.replayer.decode_sizes, len(tokens)) or len(tokens)
        if 2 * count > plan.num_tokens:
            return None
        return self.platform.upload(np.array(tokens + tokens[-1:] * (count - len(tokens))))

    def _forward(
        self, size: int, whole_prompts: WholePrompts | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        token_ids, positions, slots = self.inputs.read(size)
        images, coordinates = self.images.read(size) if self.images else (None, None)
        batch = Batch(
            token_ids=token_ids,
            positions=positions,
            slots=[slots[group] for group in self.attention.layer_groups],
            kv=self.attention.kv,
            attend=self.attention.attend,
            whole_prompts=whole_prompts,
            images=images,
            coordinates=coordinates,
            recur=self.states.recur if self.states else None,
            tap=self.taps.keep if self.taps else None,
            carried=None if self.carried is None else self.carried[:size],
            wanted=wanted,
        )
        if self.drafter:
            earlier = self.taps.read(size) if self.taps else {}
            return self.drafter.run_target(self.model, batch, slots[MAIN], earlier)
        return self.model.forward(batch)

    def _decode(self, size: int) -> Tensor:
        hidden = self._forward(size)
        self.model.logits(hidden, self.sampling.logits[:size])
        # Each recording keeps its result alive.
        return hidden if self.hidden_states.enabled else hidden.new_empty(0)

    def _finish_chunks(self, plan: StepPlan, hidden: Tensor) -> list[tuple[int, Scores]]:
        """Compute logits for just the tokens that sample, and score the prompts that ask for it."""
        end = len(plan.rows)
        scored = []
        for index, chunk in enumerate(plan.chunks):
            start, end = end, end + chunk.num_tokens
            for offset in range(0, len(chunk.score_ids), ROWS_AT_ONCE):
                targets = chunk.score_ids[offset : offset + ROWS_AT_ONCE]
                states = hidden[start + chunk.score_offset + offset :][: len(targets)]
                scored.append((index, self._score(chunk.row, states, targets)))
        if sampled := _sampled_tokens(plan):
            last = hidden.index_select(0, self.platform.upload(np.array(sampled)))
            if self.adapters:
                self.adapters.select(self.inputs.token_rows[sampled], len(sampled))
            self.model.logits(last, self.sampling.logits[: len(sampled)])
        return scored

    def _score(self, row: int, hidden: Tensor, targets: list[int]) -> Scores:
        logits = self.sampling.logits.new_empty(len(targets), self.sampling.logits.shape[1])
        if self.adapters:
            self.adapters.select([row] * len(targets), len(targets))
        self.model.logits(hidden, logits)
        specs = [self.sampling.logprob_specs[row]] * len(targets)
        return Scores(self.platform, logits, self.platform.upload(np.array(targets)), specs)


def _sampled_tokens(plan: StepPlan) -> list[int]:
    end = len(plan.rows)
    sampled = list(range(end))
    for chunk in plan.chunks:
        end += chunk.num_tokens
        if chunk.samples:
            sampled.append(end - 1)
    return sampled
