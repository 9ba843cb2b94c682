"""The token exchanges that we ship."""

from types import SimpleNamespace

import pytest

from graftwork import testing
from graftwork.api import ExchangeContext
from graftwork.registry import Setup


class TestNone(testing.ExchangeContract):
    provider = "none"


class TestAllToAll(testing.ExchangeContract):
    provider = "all_to_all"


@pytest.mark.full
class TestLowLatency(TestAllToAll):
    options = {"deepep_mode": "low_latency"}


@pytest.mark.parametrize("name", ["deepep", "mooncake"])
def test_sglangs_names_get_a_stand_in_that_follows_deepep_mode(name, caplog):
    caplog.set_level("WARNING", "graftwork")
    setup = Setup({"device": "cpu", "moe_a2a_backend": name, "deepep_mode": "normal"})
    context = ExchangeContext(ranks=SimpleNamespace(rank=0), twins=None)
    assert not setup.build(setup.choose("exchange"), context).recordable
    setup.warn_about_unused_options(setup.built)
    assert caplog.messages == [
        f"moe_a2a_backend={name} is not built in, so all_to_all stands in for it."
    ]
