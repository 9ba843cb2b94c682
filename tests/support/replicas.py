"""What the tests of data parallelism share."""

import psutil

from tests.support.processes import is_running


def replica_processes(parent=None, besides=()):
    """By rank, which ends each one's command line."""
    found = {}
    for child in psutil.Process(parent).children(recursive=True):
        if child in besides or not is_running(child):
            continue
        if "graftwork.worker" in (words := child.cmdline()):
            found |= {int(words[-1]): child} if words[-1].isdigit() else {}
    return found
