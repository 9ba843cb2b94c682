"""The suite for a `LogitProcessor`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, ClassVar

import pytest
import torch
from torch import Tensor

from graftwork.api import (
    LogitBatch,
    LogitProcessor,
    LogitProcessorContext,
    LogitRequest,
    RequestError,
)
from graftwork.testing.tensors import TensorContract, Tensors

NUM_STEPS = 8


class LogitProcessorContract(TensorContract):
    kind = "logit_processor"
    vocab_size: ClassVar[int] = 97
    """The width of the logits."""
    prompt_ids: ClassVar[Sequence[int]] = (5, 6, 7)
    """Every request's prompt."""
    examples: ClassVar[Sequence[Mapping[str, Any] | None]] = (None, None)
    """Valid `custom_params`. With `prompt_ids`, one must change a logit within a few steps."""

    @pytest.fixture
    def processor(self, tensors: Tensors) -> LogitProcessor:
        """A new one."""
        context = LogitProcessorContext(platform=tensors.platform, vocab_size=self.vocab_size)
        processor: LogitProcessor = self.build(context)
        return processor

    def request(self, params: Any, output_ids: Sequence[int] = ()) -> LogitRequest:
        """With `params` as its `custom_params`."""
        return LogitRequest(
            origin_input_ids=list(self.prompt_ids),
            output_ids=list(output_ids),
            custom_params=deepcopy(params),
        )

    def process(
        self, processor: LogitProcessor, tensors: Tensors, logits: Tensor, requests: list[Any]
    ) -> Tensor:
        """Call it on host `logits`, and give the result on the host."""
        outputs = [list(request.output_ids) for request in requests]
        batch = LogitBatch(logits=tensors.send(logits.float()), requests=requests)
        result = tensors.fetch(processor.process(batch))
        assert result.shape == logits.shape
        assert not result.isnan().any()
        assert (result.amax(dim=1) > -torch.inf).all(), "No token is left to draw."
        assert [request.output_ids for request in requests] == outputs
        assert all(request.origin_input_ids == list(self.prompt_ids) for request in requests)
        return result

    def test_a_row_depends_on_neither_its_batch_nor_a_retraction(
        self, processor: LogitProcessor, tensors: Tensors
    ) -> None:
        requests = [self.request(params) for params in self.examples]
        changed = False
        for _ in range(NUM_STEPS):
            logits = tensors.normal(len(requests), self.vocab_size)
            together = self.process(processor, tensors, logits, requests)
            changed |= not torch.equal(together, logits)
            for i, (params, request) in enumerate(zip(self.examples, requests, strict=True)):
                restarted = self.request(params, request.output_ids)
                alone = self.process(processor, tensors, logits[i : i + 1], [restarted])
                torch.testing.assert_close(alone[0], together[i], rtol=1e-5, atol=1e-5)
                request.output_ids.append(int(together[i].argmax()))
        assert changed, "No example changed a logit, so this has tested nothing."

    @pytest.mark.parametrize("value", [None, "text", -1, 2**62, [-1], [2**62], [[0]], {}], ids=repr)
    def test_bad_params_are_refused_or_harmless(
        self, processor: LogitProcessor, tensors: Tensors, value: Any
    ) -> None:
        spoilt = [{**params, key: value} for params in self.examples if params for key in params]
        for params in [None, {}, *spoilt]:
            logits = tensors.normal(1, self.vocab_size)
            with suppress(RequestError):
                self.process(processor, tensors, logits, [self.request(params)])
