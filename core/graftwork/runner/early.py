"""The runner of a pipeline stage before the last."""

from dataclasses import dataclass

from torch import Tensor

from graftwork.api import WholePrompts
from graftwork.runner.runner import LaunchedStep, Runner
from graftwork.runner.sampling.logprobs import Scores
from graftwork.scheduler.plan import StepPlan


@dataclass(kw_only=True)
class EarlyRunner(Runner):
    """It has no logits, and leaves each step's result in a fixed buffer."""

    result: Tensor

    def sample(self, step: LaunchedStep) -> None:
        step.marker = self.platform.download(self.inputs.last_tokens[:1])

    def _forward(
        self, size: int, whole_prompts: WholePrompts | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        """The next stage wants every token."""
        return self.result[:size].copy_(super()._forward(size, whole_prompts))

    def _decode(self, size: int) -> Tensor:
        return self._forward(size)

    def _finish_chunks(self, plan: StepPlan, hidden: Tensor) -> list[tuple[int, Scores]]:
        return []
