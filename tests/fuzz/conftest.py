import os
import random

import pytest

SEEDS = int(os.environ.get("GRAFTWORK_FUZZ_SEEDS", "8"))


@pytest.fixture(params=[0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, SEEDS))])
def rng(request):
    """The seed is in the test's name, so a failure comes back when that test is run again."""
    return random.Random(request.param)
