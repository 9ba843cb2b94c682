"""A `Spy` that child processes can import. `logged_EAGLE` and its like write to a file."""

import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from graftwork.api import Capability, hookimpl
from tests.support.speculation import Spy

FILE_VARIABLE = "LOGGED_DRAFTS_FILE"


def _write(entry):
    with Path(os.environ[FILE_VARIABLE]).open("a") as file:
        print(json.dumps(entry), file=file)


def read_drafts():
    """Each text, with what was drafted for it."""
    return list(map(json.loads, Path(os.environ[FILE_VARIABLE]).read_text().splitlines()))


@hookimpl
def graftwork_proposers():
    for name in ("EAGLE", "EAGLE3"):
        spy = Spy(name)
        spy.seen = SimpleNamespace(append=_write)
        [provider] = spy.graftwork_proposers()
        yield replace(provider, name=f"logged_{name}", capabilities={Capability.DRAFT_HEAD})
