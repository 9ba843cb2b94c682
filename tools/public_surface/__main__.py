"""Adds what is new to the snapshot: `python -m tools.public_surface`."""

from tools.public_surface import SNAPSHOT, update
from tools.public_surface.current import current_surface

update(SNAPSHOT, current_surface)
