"""Adds what is new to the snapshot: `python -m tools.public_surface`."""

import argparse
import sys

from tools.public_surface import SNAPSHOT, breaks, read, write
from tools.public_surface.current import current_surface

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--accept-breaks",
    action="store_true",
    help="Also record the loss of what was never released, and defaults that only affect speed.",
)
accept_breaks = parser.parse_args().accept_breaks
surface = current_surface()
found = list(breaks(read(), surface))
print(*found, sep="\n", end="\n" if found else "")
if found and not accept_breaks:
    sys.exit("These would break users, so the snapshot is unchanged. See --help.")
write(surface)
print(f"Wrote {SNAPSHOT}.")
