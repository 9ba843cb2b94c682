"""The suite for a `TrainerGroup`."""

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from torch import Tensor

from graftwork.api import Platform, RequestError, SentTensor, TrainerGroup, TrainerGroupContext
from graftwork.testing.base import Contract

Trainer = Callable[[TrainerGroupContext, Sequence[Sequence[Tensor]]], None]


class TrainerGroupContract(Contract):
    """Define the fixture `trainer`: a function of the engine's context and a list of buckets.

    It is run on a thread. It creates the group as rank 0, sends each bucket's tensors, and leaves.
    """

    kind = "trainer_group"

    @pytest.fixture
    def context(self, platform: Platform) -> TrainerGroupContext:
        """For a group of two, at a free port on loopback."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            host, port = probe.getsockname()
        return TrainerGroupContext(
            platform=platform, name="a group", host=host, port=port, rank=1, size=2, timeout=20
        )

    def test_buckets_arrive_whole_and_are_not_overwritten(
        self, context: TrainerGroupContext, trainer: Trainer
    ) -> None:
        values = torch.arange(24.0)
        buckets = [
            [values.view(2, 3, 4), -values.view(2, 3, 4), values[:7].bfloat16()],
            [values.view(2, 3, 4) * 2, values.to(torch.int32), torch.arange(2.0**20)],
        ]
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(trainer, context, buckets)
            group: TrainerGroup = self.build(context)
            received = [group.receive(_announce(bucket)) for bucket in buckets]
            context.platform.synchronize()
            group.close()
            sending.result()
        on_host = [[tensor.cpu() for tensor in bucket] for bucket in received]
        torch.testing.assert_close(on_host, buckets, rtol=0, atol=0)

    def test_an_absent_trainer_is_refused(self, context: TrainerGroupContext) -> None:
        with pytest.raises(RequestError):
            self.build(replace(context, timeout=0.2))

    def test_a_bucket_that_never_comes_is_not_made_up(
        self, context: TrainerGroupContext, trainer: Trainer
    ) -> None:
        bucket, made_up = [torch.ones(4)], None
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(trainer, context, [bucket])
            group: TrainerGroup = self.build(context)
            group.receive(_announce(bucket))
            sending.result()
        with suppress(Exception):
            made_up = group.receive(_announce(bucket))
        group.abort()
        assert made_up is None


def _announce(bucket: Sequence[Tensor]) -> list[SentTensor]:
    return [
        SentTensor(name=f"weight.{index}", dtype=tensor.dtype, shape=tuple(tensor.shape))
        for index, tensor in enumerate(bucket)
    ]
