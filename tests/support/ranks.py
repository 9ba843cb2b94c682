"""Engines whose model is split over several processes."""

from contextlib import contextmanager

import psutil

from tests.support.parity import open_engine


@contextmanager
def open_ranks(path, tp_size=2, **options):
    with open_engine(path, "cpu", in_process=False, tp_size=tp_size, **options) as (engine, _):
        yield engine


def followers(among):
    return [process for process in among if "graftwork.ranks" in process.cmdline()]


def descendants():
    return set(psutil.Process().children(recursive=True))
