"""`moe_runner_backend` moves the experts, and nothing else, to another kernel provider."""

from collections import Counter

import pytest

from graftwork.api import ConfigurationError, Kernels, Provider, hookimpl
from tests.support.parity import check_greedy, open_engine
from tests.support.reference import Reference


class Counting:
    def __init__(self):
        self.calls = Counter()

    @hookimpl
    def graftwork_kernels(self):
        calls = self.calls

        class Counted(Kernels):
            def experts(self, *arguments):
                calls["experts"] += 1
                return super().experts(*arguments)

            def linear(self, *arguments):
                calls["linear"] += 1
                return super().linear(*arguments)

        yield Provider("counted", Counted)


def test_only_the_experts_move(variant):
    path, plugin = variant("mixtral"), Counting()
    with open_engine(path, "cpu", plugins=[plugin], moe_runner_backend="counted") as (engine, _):
        check_greedy(engine, Reference(path), [[5, 6, 7]], 3)
    assert set(plugin.calls) == {"experts"}


def test_an_unknown_backend_is_refused_with_the_usable_ones(variant):
    with (
        pytest.raises(ConfigurationError, match=r"absent.*torch"),
        open_engine(variant("mixtral"), "cpu", moe_runner_backend="absent"),
    ):
        pass
