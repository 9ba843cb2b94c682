"""Runs a `graftwork` command in this process, which then has its signals and its exit status."""

import runpy
import sys
from collections.abc import Sequence


def run(command: str, arguments: Sequence[str]) -> None:
    sys.argv[1:] = [command, *arguments]
    runpy.run_module("graftwork", run_name="__main__")
