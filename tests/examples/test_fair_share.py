import pytest

from examples.plugins import fair_share
from graftwork import testing
from graftwork.api import ConfigurationError, Observer, Provider, hookimpl
from tests.support.engines import GREEDY, PROMPT, assert_at_rest, small_engine, state, wait_until


@pytest.mark.full
class TestFairShare(testing.PolicyContract):
    provider = "fair_share"
    plugins = [fair_share]

    def make_requests(self, count, seed=0):
        requests = super().make_requests(count, seed)
        for request in requests:
            request.metadata["tenant"] = request.arrival % 3
        return requests


class Order(Observer):
    tenants = ""

    def request_ended(self, request):
        self.tenants += str(request.metadata.get("tenant", ""))


class Watching:
    @hookimpl
    def graftwork_observers(self):
        yield Provider("order", Order)


def start(path, **options):
    plugins = {"plugins": [fair_share, Watching()], "observers": ["order"]}
    return small_engine(path, **plugins, **{"schedule_policy": "fair_share"} | options)


def order_served(engine, tenants):
    """One request for each letter, all waiting from the start."""
    engine.observers["order"].tenants = ""
    metadata = [{"tenant": tenant} for tenant in tenants]
    engine.pause_generation(mode="in_place")
    chunks = engine.generate(None, GREEDY, [PROMPT] * len(tenants), metadata=metadata, stream=True)
    wait_until(lambda: state(engine)["num_waiting_reqs"] == len(tenants))
    engine.continue_generation()
    list(chunks)
    return engine.observers["order"].tenants


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with start(tiny_llama, max_running_requests=2, tenant_weights={"p": 3}) as engine:
        yield engine


def test_a_flood_does_not_delay_a_later_tenant(engine):
    served = order_served(engine, "a" * 12 + "b" * 3)
    assert served[:6].count("b") == 3


def test_shares_follow_the_weights(engine):
    served = order_served(engine, "f" * 16 + "p" * 16)
    assert served[:16].count("p") == pytest.approx(12, abs=1)


def test_staying_away_earns_no_credit(engine):
    order_served(engine, "c" * 12)
    served = order_served(engine, "c" * 8 + "d" * 8)
    assert served[:8].count("c") >= 3


def test_any_json_is_a_tenant(engine):
    metadata = [{"tenant": tenant} for tenant in ([1], {"a": 1}, None, 1.5)]
    assert len(engine.generate(None, GREEDY, [PROMPT] * 4, metadata=metadata)) == 4
    assert_at_rest(engine)


@pytest.mark.full
def test_a_weight_must_be_positive(tiny_llama):
    with pytest.raises(ConfigurationError, match="tenant_weights"):
        start(tiny_llama, tenant_weights={"p": 0})
