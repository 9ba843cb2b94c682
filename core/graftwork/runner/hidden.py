"""The final hidden states of the requests that ask for them."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from graftwork.api import Download, Platform
from graftwork.scheduler.plan import StepPlan


@dataclass
class HiddenDownload:
    counts: dict[int, int]
    """Tokens, by index in the plan's rows followed by its chunks."""
    states: Download

    def wait(self) -> dict[int, list[bytes]]:
        states = iter(self.states.wait())
        return {i: [next(states).tobytes() for _ in range(n)] for i, n in self.counts.items()}


class HiddenStates:
    def __init__(self, platform: Platform, enabled: bool) -> None:
        self._platform = platform
        self.enabled = enabled
        self._rows: set[int] = set()

    def launch(self, plan: StepPlan, hidden: Tensor) -> HiddenDownload | None:
        for admission in plan.admissions:
            self._rows.discard(admission.row)
            if admission.return_hidden_states:
                self._rows.add(admission.row)
        if not self._rows:
            return None
        rows = plan.rows + [chunk.row for chunk in plan.chunks]
        sizes = [1] * len(plan.rows) + [chunk.num_tokens for chunk in plan.chunks]
        wanted = [row in self._rows for row in rows]
        if not any(wanted):
            return None
        tokens = self._platform.upload(np.flatnonzero(np.repeat(wanted, sizes)))
        states = self._platform.download(hidden.index_select(0, tokens).float())
        return HiddenDownload({i: size for i, size in enumerate(sizes) if wanted[i]}, states)
