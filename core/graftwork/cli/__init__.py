"""The `graftwork` command. All subcommands but `plugins` come from plugins."""

from graftwork.cli.dispatch import main

__all__ = ["main"]
