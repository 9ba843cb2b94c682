"""Engines whose model is split over several processes."""

from contextlib import contextmanager

import pytest

from graftwork.api import EngineError
from tests.support.engines import wait_until
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.processes import have_ended, is_running


@contextmanager
def open_ranks(path, tp_size=2, **options):
    with open_engine(path, "cpu", in_process=False, tp_size=tp_size, **options) as (engine, _):
        yield engine


def followers(among):
    return [one for one in among if is_running(one) and "graftwork.ranks" in one.cmdline()]


def check_killing(victim, streams, processes, message="signal 9"):
    """All end long before the watchdog would notice."""
    victim.kill()
    wait_until(lambda: have_ended(processes), 20)
    for stream in streams:
        with pytest.raises(EngineError, match=message):
            list(stream)


class Partners:
    """Tests for any layout of two replicas that share experts, as `engine` and `reference`."""

    def test_both_replicas_match_transformers(self, engine, reference):
        metas = check_greedy(engine, reference, branching_prompts(), 7, logprob_start_len=0)
        assert {meta["dp_rank"] for meta in metas} == {0, 1}

    @pytest.mark.parametrize("dp_rank", [0, 1])
    def test_an_idle_replica_lends_its_experts(self, engine, reference, dp_rank):
        check_greedy(engine, reference, branching_prompts()[:3], 5, routed_dp_rank=dp_rank)


def with_last_row(change):
    """For `altered`: changes a row of an adapter that the last rank alone holds."""

    def edit(tensors):
        name = min(name for name in tensors if "up_proj.lora_B" in name)
        tensors[name][-1] += change
        return tensors

    return edit
