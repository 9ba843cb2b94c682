"""What the tests of data parallelism share."""

import psutil


def replica_processes(parent=None, besides=()):
    """By rank, which ends each one's command line."""
    found = {}
    for child in psutil.Process(parent).children(recursive=True):
        if child in besides or not is_running(child):
            continue
        if "graftwork.worker" in (words := child.cmdline()):
            found |= {int(words[-1]): child} if words[-1].isdigit() else {}
    return found


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
