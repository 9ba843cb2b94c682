"""What every child process of an engine does, whatever its job."""

import gc
import os
import select
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import msgspec


def become_child(directory: Path, *, owns_directory: bool) -> dict[str, Any]:
    """Tie this process's life to its parent's, and return the engine's options."""
    # A supervisor may signal every process at once, and the parent needs this one to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    owned = directory if owns_directory else None
    threading.Thread(target=_exit_with_parent, args=(owned,), daemon=True).start()
    return msgspec.msgpack.decode((directory / "options").read_bytes(), type=dict[str, Any])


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
        # The main thread may trip over a missing file. It must neither report that nor end first.
        sys.excepthook = lambda *_: threading.Event().wait()
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)
