"""Why a node's ranks ended, from the first to fail. The others' failures follow from that one."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from graftwork.transport.messages import Failed

_FILE = "last-words"


def leave_word(directory: Path, failure: Failed) -> None:
    draft = directory / f"{_FILE}-{os.getpid()}"
    with suppress(OSError):  # Another rank was first, or the engine has gone.
        draft.write_bytes(msgspec.json.encode(failure))
        os.link(draft, directory / _FILE)


def last_words(directory: Path) -> Failed | None:
    try:
        return msgspec.json.decode((directory / _FILE).read_bytes(), type=Failed)
    except FileNotFoundError:
        return None
