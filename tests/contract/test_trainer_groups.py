import socket
from datetime import timedelta

import pytest
from torch.distributed import PrefixStore, ProcessGroupGloo, TCPStore

from graftwork.testing import TrainerGroupContract


class TestGloo(TrainerGroupContract):
    provider = "gloo"

    @pytest.fixture
    def trainer(self, monkeypatch):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))

        def train(context, buckets):
            timeout = timedelta(seconds=context.timeout)
            store = TCPStore(context.host, context.port, context.size, True, timeout)
            for prefix in (context.name, f"{context.name}/", "cpu/"):
                store = PrefixStore(prefix, store)
            group = ProcessGroupGloo(store, 0, context.size, timeout)
            for tensor in (tensor for bucket in buckets for tensor in bucket):
                group.broadcast(tensor, 0).wait()
            group.shutdown()

        return train
