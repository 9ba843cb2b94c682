import pytest

from tests.support.file_server import file_server


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path`."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("graftwork_loaders_remote.store.FIRST_PAUSE_SECONDS", 0.001)
    with file_server(tmp_path) as server:
        yield server
