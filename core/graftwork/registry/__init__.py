"""Finds plugins, checks options, and chooses and builds providers."""

from graftwork.registry.discovery import Entry, Registry
from graftwork.registry.setup import Setup

__all__ = ["Entry", "Registry", "Setup"]
