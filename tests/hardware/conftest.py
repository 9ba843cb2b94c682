import gc

import pytest

from tests.hardware import simulated


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # Each takes longer than a test.
    return simulated.install(monkeypatch)
