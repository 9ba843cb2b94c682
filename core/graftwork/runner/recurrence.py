"""The recurrent group: each running request's states, in the slot after its row's number."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np
import torch
from torch import Tensor

from graftwork.api import ModelContext, Platform, Sequences
from graftwork.runner.replay import Replayer
from graftwork.runner.sizing import Sizes
from graftwork.scheduler.plan import StepPlan


class RecurrentStates:
    """Slot 0 takes padding. Until `allocate` is called, only warm-up's row has another."""

    def __init__(
        self, platform: Platform, context: ModelContext, replayer: Replayer, sizes: Sizes
    ) -> None:
        self._platform = platform
        self._specs = specs = context.recurrent_layers
        self._replayer = replayer
        self._kinds = Counter(state for spec in specs for state in spec.states)
        self.slot_bytes = sum(
            count * prod(shape) * dtype.itemsize for (shape, dtype), count in self._kinds.items()
        )
        empty = partial(torch.empty, dtype=context.dtype, device=platform.device)
        self._inputs = empty(sizes.max_tokens * max(sum(spec.input_widths) for spec in specs))
        self._out = empty(sizes.max_tokens * max(spec.output_width for spec in specs))
        self._slots = torch.zeros(sizes.max_requests, dtype=torch.int32, device=platform.device)
        self._parts: list[tuple[slice, Sequences]] = []
        self._reading = False
        self.allocate(1)

    def allocate(self, num_rows: int) -> None:
        # Like states are stacked, so that one op resets a request in every layer.
        self.pools = [
            torch.empty(count, num_rows + 1, *shape, dtype=dtype, device=self._platform.device)
            for (shape, dtype), count in self._kinds.items()
        ]
        unused = {kind: iter(pool) for kind, pool in zip(self._kinds, self.pools, strict=True)}
        self._states = [[next(unused[state]) for state in spec.states] for spec in self._specs]

    def prepare(self, plan: StepPlan, size: int) -> None:
        """Plan a step of `size` tokens."""
        self._reading, self._parts = bool(plan.chunks), []
        upload, split = self._platform.upload, len(plan.rows) if plan.chunks else size
        if split:
            slots = np.zeros(split, np.int32)
            slots[: len(plan.rows)] = np.add(plan.rows, 1)
            self._parts.append((slice(split), Sequences(slots=upload(slots, self._slots[:split]))))
        if not plan.chunks:
            return
        lengths = [chunk.num_tokens for chunk in plan.chunks]
        sequences = Sequences(
            slots=upload(np.array([chunk.row + 1 for chunk in plan.chunks], np.int32)),
            bounds=upload(np.array([0, *accumulate(lengths)], np.int32)),
            lengths=lengths,
        )
        self._parts.append((slice(split, split + sum(lengths)), sequences))
        if fresh := [chunk.row + 1 for chunk in plan.chunks if chunk.start == 0]:
            index = upload(np.array(fresh, np.int64))
            for pool in self.pools:
                pool.index_fill_(1, index, 0)

    def recur(self, layer: int, advance: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if not self._reading:
            [(_, sequences)] = self._parts
            return advance(sequences, self._states[layer], *inputs)
        tokens, width = inputs[0].shape[0], self._specs[layer].output_width
        out = self._out[: tokens * width].view(tokens, width)
        if self._replayer.recording:
            work = partial(self._advance, layer, advance, self._fixed_copies(inputs), out)
            self._replayer.recorder.interrupt(work)
        else:
            self._advance(layer, advance, inputs, out)
        return out

    def _fixed_copies(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """So that a recording needn't keep each layer's inputs alive."""
        sizes = [x.numel() for x in inputs]
        buffers = self._inputs[: sum(sizes)].split_with_sizes(sizes)
        return [buffer.view(x.shape).copy_(x) for buffer, x in zip(buffers, inputs, strict=True)]

    def _advance(
        self, layer: int, advance: Callable[..., Tensor], inputs: Sequence[Tensor], out: Tensor
    ) -> None:
        for tokens, sequences in self._parts:
            out[tokens].copy_(advance(sequences, self._states[layer], *(x[tokens] for x in inputs)))
