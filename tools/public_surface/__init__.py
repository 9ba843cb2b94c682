"""A record of what users may rely on, and the rule for which changes to it break them.

Each part of the surface has a name and a set of facts. A fact that starts with `needs` is a demand
on users, and may only be dropped. Any other is a promise, and may only be added.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

Surface = dict[str, set[str]]

SNAPSHOT = Path(__file__).parents[2] / "tests" / "compatibility" / "surface.json"


def read(file: Path = SNAPSHOT) -> Surface:
    return {name: set(facts) for name, facts in json.loads(file.read_text("utf-8")).items()}


def write(surface: Surface, file: Path = SNAPSHOT) -> None:
    lines = (f"{json.dumps(name)}: {json.dumps(sorted(surface[name]))}" for name in sorted(surface))
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def update(file: Path, current: Callable[[], Surface]) -> None:
    """The command that brings a snapshot up to date."""
    parser = argparse.ArgumentParser(description=f"Adds what is new to {file.name}.")
    parser.add_argument(
        "--accept-breaks",
        action="store_true",
        help="Also record the loss of what was never released, and new defaults for speed.",
    )
    accept_breaks = parser.parse_args().accept_breaks
    surface = current()
    found = list(breaks(read(file), surface))
    print(*found, sep="\n", end="\n" if found else "")
    if found and not accept_breaks:
        sys.exit("These would break users, so the snapshot is unchanged. See --help.")
    write(surface, file)
    print(f"Wrote {file}.")


def breaks(old: Surface, new: Surface) -> Iterator[str]:
    for name, facts in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for fact in sorted(facts - new[name]):
            is_covered = fact.startswith("takes ") and "takes any" in new[name]
            if not fact.startswith("needs ") and not is_covered:
                yield f"{name} has lost: {fact}"
        for fact in sorted(new[name] - facts):
            if fact.startswith("needs ") and not any(_is_looser(fact, was) for was in facts):
                yield f"{name} now {fact}"


def _is_looser(demand: str, was: str) -> bool:
    (bound, _, limit), (old_bound, _, old_limit) = demand.rpartition(" "), was.rpartition(" ")
    if bound != old_bound or not bound.endswith((">", ">=", "<", "<=")):
        return False
    return (float(limit) < float(old_limit)) == (">" in bound)
