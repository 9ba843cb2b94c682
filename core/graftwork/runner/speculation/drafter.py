"""Runs a draft model, whose KV lies in the main pages beside the target's.

It computes nothing until drafts are wanted, and then catches up. So it costs a prompt nothing, and
next to nothing while drafting doesn't pay. What it has written to a page stays with that page, in
the prefix cache too.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graftwork.api import (
    Batch,
    DraftHead,
    DraftRequest,
    Drafts,
    Model,
    Proposer,
    ProposerContext,
    Sampler,
    SamplingBatch,
)
from graftwork.layers.parts import VocabularyLayer
from graftwork.runner.attention import AttentionRouter
from graftwork.runner.replay import Replayer, bucket
from graftwork.runner.rows import RowTables
from graftwork.runner.sizing import MAIN, Sizes
from graftwork.scheduler.plan import Chunk, StepPlan

_FIELDS = range(7)
_ROW, _POSITION, _SLOT, _TOKEN, _SOURCE, _DRAFT, _NEXT_SLOT = _FIELDS
"""A pass's inputs. The last three: where a query's token is read, and its results are put."""


@dataclass(frozen=True)
class Shared:
    """What the drafter has in common with the target's runner."""

    tables: RowTables
    replayer: Replayer
    sampler: Sampler
    records_sampler: bool
    logits: Tensor


@dataclass
class _Chain:
    request: DraftRequest
    end: int
    """The positions before this have known tokens."""
    length: int
    offset: int = 0


class Drafter(Proposer):
    """It draws with the request's own seed and parameters, and so tends to draw as the target."""

    def __init__(
        self,
        context: ProposerContext,
        model: Model,
        attention: AttentionRouter,
        shared: Shared,
        sizes: Sizes,
    ) -> None:
        super().__init__(context)
        self.model = model
        self.head = model if isinstance(model, DraftHead) else None
        self.lookahead = int(self.head is not None)
        """How many tokens past a position its KV depends on."""
        target = context.target.context
        borrowed = target.adaptable if self.head and target.ranks else ()
        self._borrowed = [layer for layer in borrowed if isinstance(layer, VocabularyLayer)]
        self._attention = attention
        attention.finds_prefixes = False  # Its queries move back after a rejection.
        self._shared = shared
        self._sizes = sizes
        self._pages = shared.tables.pages[MAIN].host
        self._num_filled = [0] * sizes.max_requests
        """By row."""
        self._base = (sizes.max_requests + 4) // 4 * 4
        size = self._base + len(_FIELDS) * (sizes.max_tokens + 3)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=context.platform.device)
        """The drafts and a cell for unwanted draws, then the inputs."""
        self.allocate(0)

    @property
    def page_bytes(self) -> int:
        features = self._features[0].nbytes * self._sizes.page_size
        return self._attention.page_bytes[MAIN] + features

    @property
    def pools(self) -> list[Tensor]:
        pools = [tensor for kv in self._attention.kv for tensor in (kv.keys, kv.values)]
        return [*pools, self._features] if self.head else pools

    @property
    def features_by_page(self) -> Tensor:
        return self._features.view(len(self._is_filled), -1)

    def allocate(self, num_pages: int) -> None:
        self._attention.allocate([num_pages])
        self._is_filled = np.zeros(num_pages + 1, bool)
        """By page."""
        context, width = self.model.context, self.head.hidden_size if self.head else 0
        slots = (num_pages + 1) * self._sizes.page_size
        self._features = torch.empty(slots, width, dtype=context.dtype, device=context.device)

    def run_target(
        self, target: Model, batch: Batch, slots: Tensor, tapped: dict[int, Tensor]
    ) -> Tensor:
        """The target's forward pass, which leaves a head's features in the main `slots`.

        `tapped` has the inputs of the layers of earlier stages, and gains the others.
        """
        if not (head := self.head):
            return target.forward(batch)

        def tap(layer: int, hidden: Tensor) -> None:
            if layer in head.tapped_layers:
                tapped[layer] = hidden.clone()

        final = target.forward(replace(batch, tap=tap))
        features = head.features([tapped[layer] for layer in head.tapped_layers], final)
        self._features.index_copy_(0, slots.long(), features)
        return final

    def forget(self, pages: list[int]) -> None:
        """They have been given other tokens."""
        self._is_filled[pages] = False

    def forget_reused_pages(self, plan: StepPlan) -> None:
        """Call it with every plan."""
        if plan.new_pages:
            self._is_filled[[page for _, _, page in plan.new_pages]] = False
        starts = {chunk.row: chunk.start for chunk in plan.chunks}
        for admission in plan.admissions:
            self._num_filled[admission.row] = 0
            num_cached = starts.get(admission.row, 0) // self._sizes.page_size
            self._is_filled[admission.pages[num_cached:]] = False

    def rehearse(self) -> None:
        """Compile and record the smaller passes, while row 0 holds only the padding page."""
        with self._alone():
            for size in reversed([size for size in self._recorded_sizes if size <= 16]):
                self._decode(np.zeros((len(_FIELDS), size), np.int32))

    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        longest = self.model.context.context_length
        chains = [
            _Chain(
                request,
                end := len(request.token_ids) - self.lookahead,
                max(min(request.max_drafts, longest - end + 1), 0),
            )
            for request in requests
        ]
        with self._alone():
            self._catch_up([chain for chain in chains if chain.length])
            total = 0
            for chain in chains:
                chain.offset, total = total, total + chain.length
            for depth in range(max(chain.length for chain in chains)):
                going = [chain for chain in chains if chain.length > depth]
                queries = self._later_queries(going, depth) if depth else self._first_queries(going)
                self._decode(queries)
        return Drafts(counts=[chain.length for chain in chains], token_ids=self._buffer[:total])

    def _alone(self) -> ExitStack:
        """Other ranks take no part in drafting, not even in the layers that a head borrows."""
        stack = ExitStack()
        for layer in self._borrowed:
            stack.enter_context(layer.alone())
        return stack

    def _catch_up(self, chains: Sequence[_Chain]) -> None:
        """Read what is too long for a decode pass. A chain that stays behind drafts nothing."""
        budget, parts, chunks = self._sizes.max_prompt_tokens, [], []
        short = min(self.context.max_drafts + 1, self._sizes.max_requests // max(len(chains), 1))
        for chain in chains:
            row, start = chain.request.row, self._skip_filled(chain)
            if chain.end - start <= short:
                continue
            if count := min(chain.end - 1 - start, budget):
                parts.append(self._known_queries(chain, start + count))
                chunks.append(Chunk(row, start, parts[-1][_TOKEN].tobytes(), samples=False))
                budget -= count
            if start + count < chain.end - 1:
                chain.length = 0
        if chunks:
            size = sum(chunk.num_tokens for chunk in chunks)
            self._upload(np.concatenate(parts, axis=1), size)
            self._attention.prepare(StepPlan(chunks=chunks), size)
            self._forward(size)

    def _skip_filled(self, chain: _Chain) -> int:
        """Pass the pages that other requests have filled, and give the first position to read."""
        row, size = chain.request.row, self._sizes.page_size
        index = self._num_filled[row] // size
        while (index + 1) * size < chain.end and self._is_filled[self._pages[row, index]]:
            index += 1
        self._num_filled[row] = max(self._num_filled[row], index * size)
        return self._num_filled[row]

    def _known_queries(self, chain: _Chain, end: int) -> np.ndarray:
        """From the row's first unfilled position. The caller must run them before any others."""
        row, size, ahead = chain.request.row, self._sizes.page_size, self.lookahead
        start, self._num_filled[row] = self._num_filled[row], end
        self._is_filled[self._pages[row, start // size : end // size]] = True
        queries = np.zeros((len(_FIELDS), end - start), np.int32)
        queries[_ROW], queries[_POSITION] = row, range(start, end)
        queries[_TOKEN] = chain.request.token_ids[start + ahead : end + ahead]
        queries[_SOURCE] = queries[_DRAFT] = -1
        return queries

    def _first_queries(self, chains: Sequence[_Chain]) -> np.ndarray:
        parts = [self._known_queries(chain, chain.end) for chain in chains]
        for chain, part in zip(chains, parts, strict=True):
            part[_DRAFT, -1] = chain.offset
        return np.concatenate(parts, axis=1)

    def _later_queries(self, chains: Sequence[_Chain], depth: int) -> np.ndarray:
        queries = np.zeros((len(_FIELDS), len(chains)), np.int32)
        queries[_ROW] = [chain.request.row for chain in chains]
        queries[_POSITION] = [chain.end - 1 + depth for chain in chains]
        queries[_DRAFT] = [chain.offset + depth for chain in chains]
        queries[_SOURCE] = queries[_DRAFT] - 1
        return queries

    @property
    def _recorded_sizes(self) -> list[int]:
        """A draft model is small, so padding costs less than more recordings would."""
        sizes = self._shared.replayer.decode_sizes if self.model.recordable else ()
        return [size for size in sizes if size.bit_count() == 1 or size == sizes[-1]]

    def _decode(self, queries: np.ndarray) -> None:
        shared, rows = self._shared, queries[_ROW]
        padded = bucket(self._recorded_sizes, len(rows))
        size = padded or len(rows)
        self._upload(queries, size)
        plan = StepPlan(rows.tolist(), queries[_POSITION].tolist())
        variant = self._attention.prepare(plan, size)
        is_random = bool(shared.tables.temperature[rows].any())
        is_filtered = bool(shared.tables.filtered[rows].any())
        score, draw = partial(self._score, size), partial(self._draw, size, is_random, is_filtered)
        shared.replayer.run(("draft", size, variant), score) if padded else score()
        if padded and shared.records_sampler:
            shared.replayer.run(("draw a draft", size, is_random, is_filtered), draw)
        else:
            draw()

    def _upload(self, queries: np.ndarray, size: int) -> None:
        """Fill in the slots, and the places that are -1. Padding is token 0 in slot 0."""
        count, width, unwanted = queries.shape[1], (size + 3) // 4 * 4, self._base - 1
        staged = np.zeros((len(_FIELDS), width), np.int32)
        staged[_ROW], staged[_SOURCE], staged[_DRAFT] = self._shared.tables.spare_row, -1, -1
        staged[:, :count] = queries
        rows, positions, drafting = queries[_ROW], queries[_POSITION], queries[_DRAFT] >= 0
        staged[_SLOT, :count] = self._slots(rows, positions)
        if self.head:
            # The target replaces these guesses when it computes their positions.
            following = self._slots(rows[drafting], positions[drafting] + 1)
            staged[_NEXT_SLOT, :count][drafting] = following
        own = self._base + _TOKEN * width + np.arange(width)
        staged[_SOURCE] = np.where(staged[_SOURCE] < 0, own, staged[_SOURCE])
        staged[_DRAFT][staged[_DRAFT] < 0] = unwanted
        self.context.platform.upload(staged.ravel(), self._buffer[self._base :][: staged.size])

    def _slots(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        indices, offsets = np.divmod(positions, self._sizes.page_size)
        slots: np.ndarray = self._pages[rows, indices] * self._sizes.page_size + offsets
        return slots

    def _inputs(self, size: int) -> Tensor:
        width = (size + 3) // 4 * 4
        return self._buffer[self._base :][: len(_FIELDS) * width].view(-1, width)[:, :size]

    def _forward(self, size: int) -> Tensor:
        inputs, attention = self._inputs(size), self._attention
        token_ids = self._buffer.index_select(0, inputs[_SOURCE])
        return self.model.forward(
            Batch(
                # The vocabularies may be padded differently.
                token_ids=token_ids.clamp_max(self.model.context.config.vocab_size - 1),
                positions=inputs[_POSITION],
                slots=[inputs[_SLOT]] * len(attention.kv),
                kv=attention.kv,
                attend=attention.attend,
                features=self._features.index_select(0, inputs[_SLOT]) if self.head else None,
            )
        )

    def _score(self, size: int) -> None:
        hidden, logits = self._forward(size), self._shared.logits[:size]
        if self.head:
            self._features.index_copy_(0, self._inputs(size)[_NEXT_SLOT].long(), hidden)
        if (vocab_size := self.model.context.config.vocab_size) == logits.shape[1]:
            self.model.logits(hidden, logits)
            return
        own, common = logits.new_empty(size, vocab_size), min(vocab_size, logits.shape[1])
        self.model.logits(hidden, own)
        logits.fill_(-torch.inf)[:, :common] = own[:, :common]

    def _draw(self, size: int, any_random: bool, any_filtered: bool) -> None:
        inputs, shared = self._inputs(size), self._shared
        batch = SamplingBatch(
            logits=shared.logits[:size],
            rows=inputs[_ROW],
            positions=inputs[_POSITION] + (1 + self.lookahead),
            tables=shared.tables.sampling,
            any_random=any_random,
            any_filtered=any_filtered,
        )
        self._buffer[: self._base].index_put_((inputs[_DRAFT],), shared.sampler.sample(batch))
