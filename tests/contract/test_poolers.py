from typing import get_args

from graftwork.api import Dense, PoolingConfig, PoolingMode
from graftwork.testing import PoolerContract
from tests.contract.test_reference_providers import OnDeferred

MODES = get_args(PoolingMode)


class TestStandard(PoolerContract):
    provider = "standard"


class TestEveryMode(TestStandard):
    config = PoolingConfig(
        modes=MODES, steps=(Dense(name="dense", inputs=32 * len(MODES), outputs=5), "normalize")
    )


class TestClassifier(TestStandard):
    dtype = "bfloat16"
    config = PoolingConfig(steps=(), labels=("no", "maybe", "yes"))


class TestDeferred(OnDeferred, TestEveryMode):
    pass
