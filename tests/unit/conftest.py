import pytest


@pytest.fixture(autouse=True)
def warnings_are_logged(caplog):
    """An earlier test's engine may have left the logger at `error`."""
    caplog.set_level("WARNING", "graftwork")
