"""The leader's children, which meet through a file and listen on loopback alone."""

import os
import subprocess
from collections.abc import Sequence

from graftwork.api import Launcher, LauncherContext, Rendezvous


class LocalLauncher(Launcher):
    def __init__(self, context: LauncherContext) -> None:
        super().__init__(context)
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, command: Sequence[str], ranks: Sequence[int]) -> None:
        for rank in ranks:
            self._children[rank] = subprocess.Popen([*command, str(rank)], stdin=subprocess.PIPE)

    def rendezvous(self) -> Rendezvous:
        from torch import distributed  # Only a rank needs it.

        # NCCL takes its address from nowhere else.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        file = str(self.context.directory / "ranks")
        store = distributed.FileStore(file, -1)  # type: ignore[attr-defined]
        return Rendezvous(store=store, address="127.0.0.1")

    def lost(self) -> str | None:
        ended = [(code, rank) for rank, child in self._children.items() if (code := child.poll())]
        if not ended:
            return None
        code, rank = min(ended)  # One that was killed is the cause of the others' exits.
        fate = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return f"Rank {rank} {fate}."

    def close(self) -> None:
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.wait()
            if child.stdin:
                child.stdin.close()
