"""Where things are kept from one start to the next."""

import os
from pathlib import Path


def user_cache() -> Path:
    """For when no option names a place. It may not exist, and with no home it's a RuntimeError."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "graftwork").expanduser()
