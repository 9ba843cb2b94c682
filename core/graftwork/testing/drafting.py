"""The suite for a `DraftPolicy`."""

import random
from typing import SupportsIndex

import pytest

from graftwork.api import CommittedStep, DraftOffer, DraftPolicy, DraftPolicyContext
from graftwork.testing.base import Contract

_NUM_STEPS = 300


class DraftPolicyContract(Contract):
    kind = "draft_policy"

    @pytest.fixture
    def policy(self) -> DraftPolicy:
        """A new one, for up to 4 drafts."""
        policy: DraftPolicy = self.build(DraftPolicyContext(max_drafts=4))
        return policy

    def step(self, policy: DraftPolicy, offer: DraftOffer, *, right: int, found: int = 4) -> int:
        """Run a step in which each request gets so many drafts at most. Returns its length."""
        quota = policy.choose(offer)
        assert all(isinstance(each, SupportsIndex) for each in (quota.length, quota.num_requests))
        assert 0 <= quota.length <= policy.context.max_drafts
        assert 0 <= quota.num_requests <= offer.num_requests
        assert quota.length * quota.num_requests <= offer.room
        drafted = [min(quota.length, found)] * quota.num_requests if quota.length else []
        length = quota.length if drafted else 0
        step = CommittedStep(
            num_requests=offer.num_requests,
            seconds=0.01 + 0.0002 * length,
            asked=bool(drafted),
            length=length,
            drafted=drafted,
            accepted=[min(count, right) for count in drafted],
        )
        policy.observe(step)
        return length

    def test_quotas_fit_their_offers(self, policy: DraftPolicy) -> None:
        rng = random.Random(0)
        for _ in range(_NUM_STEPS):
            offer = DraftOffer(num_requests=rng.choice([1, 3, 40]), room=rng.choice([0, 2, 7, 200]))
            self.step(policy, offer, right=rng.randrange(5), found=rng.choice([0, 1, 4, 4]))

    def test_steps_may_have_no_time_no_requests_or_no_pages_to_spare(
        self, policy: DraftPolicy
    ) -> None:
        for step in (
            CommittedStep(num_requests=0),
            CommittedStep(num_requests=2),
            CommittedStep(num_requests=2, seconds=0.01, asked=True),
            CommittedStep(num_requests=2, asked=True, length=2, drafted=[2, 0], accepted=[1, 0]),
        ):
            policy.observe(step)
            self.step(policy, DraftOffer(num_requests=2, room=8), right=1)

    def test_it_drafts_where_drafts_are_right_and_cheap(self, policy: DraftPolicy) -> None:
        offer = DraftOffer(num_requests=1, room=100)
        assert any([self.step(policy, offer, right=4) for _ in range(_NUM_STEPS)][-20:])
