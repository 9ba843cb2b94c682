"""A rank other than the leader: `python -m graftwork.ranks DIRECTORY DP_RANK RANK`."""

import os
import sys
import time
from pathlib import Path

from graftwork.child import become_child, freeze_heap
from graftwork.frontend.logs import set_log_level
from graftwork.ranks.last_words import last_words
from graftwork.registry import Setup
from graftwork.registry.options import build_options
from graftwork.registry.settings import ProcessOptions

_LINGER_SECONDS = 3
"""A rank that has lost another stays this long, so that its own end isn't taken for the cause."""


def main(directory: Path, dp_rank: int, rank: int) -> None:
    given = become_child(directory, owns_directory=False) | {"show_progress": False}
    set_log_level(build_options(ProcessOptions, given).log_level, f" DP{dp_rank} TP{rank}")
    from graftwork.ranks.follower import follow

    follow(Setup(given), directory, dp_rank, rank, freeze_heap)
    if not last_words(directory):
        time.sleep(_LINGER_SECONDS)
    os._exit(1)  # With no clean-up, as the others wait to hear of it.


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
