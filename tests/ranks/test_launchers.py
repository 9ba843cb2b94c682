"""The launchers that we ship."""

import pytest

from graftwork import testing


class TestLocal(testing.LauncherContract):
    provider = "local"

    @pytest.fixture(autouse=True)
    def keep_the_environment(self, monkeypatch):
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
