"""What the scheduler plans for a pipeline, without any process."""

from types import SimpleNamespace

import pytest

from tests.support.simulation import PipelineSimulation


@pytest.mark.parametrize("depth", [1, 2], ids=["in_turn", "overlapped"])
def test_every_stage_has_an_even_share_of_the_requests(depth):
    simulation = PipelineSimulation(depth=depth)
    simulation.fill_stages(3)
    for token_id in range(6):
        simulation.submit([token_id], 30)
    simulation.step(8)
    for _ in range(20):
        simulation.step()
        assert len(simulation.ahead) == 2  # The last stage has the third.
        assert sorted(row for plan in simulation.plans[-3:] for row in plan.rows) == [*range(6)]
        assert len(simulation.plans[-1].rows) == 2
    simulation.finish()


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages():
    simulation = PipelineSimulation(prompt_budget=4)
    simulation.fill_stages(3)
    simulation.submit(range(20), 2)
    simulation.step(2)
    assert [plan.chunks[0].start for plan in simulation.ahead] == [0, 4]
    simulation.finish()


def test_an_aborted_request_keeps_its_adapter_until_the_last_stage_has_launched_it():
    simulation, forgotten = PipelineSimulation(prompt_budget=4), []
    keeper = SimpleNamespace(prepare=lambda _: True, forget=lambda spec: forgotten.append(spec.id))
    simulation.scheduler.prerequisites.append(keeper)
    simulation.fill_stages(3)
    request_id = simulation.submit(range(20), 2)
    simulation.step(2)
    simulation.abort(request_id)
    simulation.step()
    assert forgotten == []
    simulation.step()
    assert forgotten == [request_id]
    simulation.finish()
