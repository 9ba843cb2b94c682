"""The child process that runs the step loop: `python -m graftwork.worker DIRECTORY [DP_RANK]`.

The directory holds the sockets and the engine's options. Standard input is a pipe that the parent
holds open and never writes to. With several replicas the engine's child is their dispatcher, and
starts one of these for each rank.
"""

import gc
import os
import select
import shutil
import signal
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from graftwork.api import ConfigurationError
from graftwork.frontend.logs import set_log_level
from graftwork.registry import Setup
from graftwork.registry.options import build_options
from graftwork.registry.settings import ProcessOptions, ReplicaOptions
from graftwork.transport.messages import Failed
from graftwork.transport.switchboard import Switchboard


def become_child(directory: Path, *, owns_directory: bool) -> dict[str, Any]:
    """Tie this process's life to its parent's, and return the engine's options."""
    # A supervisor may signal every process at once, and the parent needs this one to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    owned = directory if owns_directory else None
    threading.Thread(target=_exit_with_parent, args=(owned,), daemon=True).start()
    return msgspec.msgpack.decode((directory / "options").read_bytes(), type=dict[str, Any])


def main(directory: Path, dp_rank: int | None = None) -> None:
    given = become_child(directory, owns_directory=True)
    if dp_rank:
        given["show_progress"] = False  # Their bars would overwrite each other.
    origin = "" if dp_rank is None else f" DP{dp_rank}"
    set_log_level(build_options(ProcessOptions, given).log_level, origin)
    with closing(Switchboard(directory)) as link:
        try:
            setup = Setup(given)
        except ConfigurationError as error:
            # The parent accepted these options, so only what can be imported differs.
            hint = "A plugin that a child process can't import needs in_process=True."
            link.send(Failed(f"{error}\n{hint}", misconfigured=True))
            return
        if dp_rank is None and setup.get(ReplicaOptions).dp_size > 1:
            from graftwork.replicas.dispatcher import dispatch

            dispatch(setup, link, directory)
            return
        if setup.get(ReplicaOptions).tp_size > 1:
            from graftwork.ranks.leader import lead

            lead(setup, link, directory, dp_rank or 0, freeze_heap)
            return
        from graftwork.runner.startup import serve

        serve(setup, link, dp_rank or 0, once_ready=freeze_heap)


def freeze_heap() -> None:
    """Otherwise each full collection stalls a step to walk the imported libraries."""
    gc.collect()
    gc.freeze()


def _exit_with_parent(directory: Path | None) -> None:
    # The pipe closes when the parent dies, unless a fork of the parent still holds it.
    parent = os.getppid()
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    if directory:
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
