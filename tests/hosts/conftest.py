import pytest

from tests.support.nodes import SECRET


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """A launcher sets NCCL's variables in the process that it takes for a rank."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_FAMILY", "AF_INET")
    monkeypatch.setenv("GRAFTWORK_CLUSTER_SECRET", SECRET)
    for name in ("RANK", "SGLANG_BLOCK_NONZERO_RANK_CHILDREN", "TORCHELASTIC_USE_AGENT_STORE"):
        monkeypatch.delenv(name, raising=False)
