"""Finds the subcommand, reads its flags and runs it."""

import argparse
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from graftwork.api import Command, CommandProvider, ConfigurationError, EngineError, Node, option
from graftwork.cli import listing
from graftwork.cli.building import Builder
from graftwork.cli.config import read_config
from graftwork.cli.flags import FlagParser
from graftwork.registry import Entry, Setup
from graftwork.registry.building import naming_failures
from graftwork.registry.nodes import locate
from graftwork.registry.options import Option, declared_options
from graftwork.registry.settings import ProcessOptions
from graftwork.registry.setup import options_classes, options_owners

logger = logging.getLogger("graftwork")

_PLUGIN_OPTIONS: list[Option] = [
    declared
    for declared in declared_options(ProcessOptions)
    if declared.name in ("plugins", "disable_plugins")
]


@dataclass(frozen=True)
class LineOptions:
    """The command line."""

    config: str | None = option(None, "A YAML file of flags. The command line wins over it.")
    dry_run: bool = option(False, "Report all problems with the flags and files, and run nothing.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status: 2 for a mistake in it, 1 for a failure."""
    logging.basicConfig(format="[%(asctime)s] %(levelname)s %(message)s", datefmt="%X")
    try:
        with naming_failures("The command"):
            return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except (ConfigurationError, EngineError) as error:
        print(f"graftwork: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigurationError) else 1
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: Sequence[str]) -> int:
    setup = Setup(_read_plugin_flags(arguments))
    name = _read_command_name(setup, arguments)
    if name == "plugins":
        return _list_plugins(setup, arguments[1:])
    return _run_command(setup, setup.lookup("command", name), arguments[1:])


def _read_plugin_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """These decide which commands and flags exist, so they are read before the others."""
    parser = FlagParser("graftwork", add_help=False)
    parser.add_options("Plugins", (*_PLUGIN_OPTIONS, *declared_options(LineOptions)))
    given = vars(parser.parse_known_args(arguments)[0])
    with suppress(ConfigurationError):  # The full reading reports it.
        for setting in read_config(given["config"]) if "config" in given else ():
            value = setting.value
            given.setdefault(setting.name, value.split() if isinstance(value, str) else value)
    return {o.name: given[o.name] for o in _PLUGIN_OPTIONS if o.name in given}


def _read_command_name(setup: Setup, arguments: Sequence[str]) -> str:
    summaries = {entry.name: entry.provider.summary for entry in setup.registry.entries("command")}
    summaries["plugins"] = listing.SUMMARY
    parser = FlagParser(
        "graftwork",
        usage="graftwork [-h] [--version] COMMAND [FLAGS]",
        description="An LLM inference engine and server in which everything is a plugin.",
        epilog="commands:\n" + "\n".join(f"  {n:<12}{s}" for n, s in sorted(summaries.items())),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=f"graftwork {version('graftwork-core')}"
    )
    if arguments and not arguments[0].startswith("-"):
        return arguments[0]
    parser.parse_known_args(arguments[:1])
    names = ", ".join(sorted(summaries))
    raise ConfigurationError(f"Start with a command: {names}. See `graftwork --help`.")


def _list_plugins(setup: Setup, arguments: Sequence[str]) -> int:
    parser = FlagParser("graftwork plugins", description=listing.SUMMARY)
    parser.add_options("Output", declared_options(listing.ListingOptions))
    parser.add_options("Plugins", _PLUGIN_OPTIONS)
    reading = parser.read(arguments)
    reading.require_no_problems()
    values = reading.values
    as_json = values.pop("json", False)
    if values.keys() != setup.given.keys():
        setup = Setup(values)  # A flag was shortened, so the first reading missed it.
    print(listing.as_json(setup) if as_json else listing.as_text(setup))
    return 0


def _run_command(setup: Setup, entry: Entry, arguments: Sequence[str]) -> int:
    reading = _parser_for(setup, entry).read(arguments)
    # `Engine` is quiet unless told otherwise; a command is not.
    values = {"log_level": "info"} | reading.values
    logger.setLevel(
        min(logging.WARNING, logging.getLevelNamesMapping()[values["log_level"].upper()])
    )
    for warning in reading.warnings:
        logger.warning("%s", warning)
    logger.setLevel(values["log_level"].upper())
    builder = Builder(setup, values)
    if not (_shape(entry).engine_flags and values.get("dry_run")):
        reading.require_no_problems()
        return _run(builder.command(entry), uses_engine=_shape(entry).engine_flags)

    from graftwork.cli.rehearsal import check_engine  # It imports torch.

    command = None
    with reading.noting_problems():
        command = builder.command(entry)
        reading.problems += command.check()
    if command is None or command.starts_engine:
        check_engine(setup.registry, builder.engine_options, reading)
    reading.require_no_problems()
    print("No problems found. The weights were not read.")
    return 0


def _run(command: Command, *, uses_engine: bool) -> int:
    node = Node()
    if uses_engine and command.starts_engine:
        with suppress(ConfigurationError):  # The command's engine reports it.
            node = locate(setup := Setup(command.context.engine_options))
    if not node.rank:
        return command.run()
    from graftwork.frontend.nodes.following import FollowingNode

    return command.follow(node, lambda: FollowingNode(setup))


def _parser_for(setup: Setup, entry: Entry) -> FlagParser:
    prog, record, shape = f"graftwork {entry.name}", entry.provider, _shape(entry)
    usage = " ".join([prog, *map(str.upper, shape.positionals), "[FLAGS]"])
    parser = FlagParser(
        prog, like_sglang=shape.engine_flags, usage=usage, description=record.summary
    )
    if record.options:
        parser.add_class(record.options, entry.package, shape.positionals)
    owners = options_owners(setup.registry)
    built = [e.provider.options for kind in shape.builds for e in setup.registry.entries(kind)]
    engine = [LineOptions, *options_classes(setup.registry)] if shape.engine_flags else []
    for options_class in filter(None, (*built, *engine)):
        parser.add_class(options_class, owners.get(options_class, "graftwork-core"))
    if not shape.engine_flags:
        parser.add_options("Plugins", _PLUGIN_OPTIONS)
    return parser


def _shape(entry: Entry) -> CommandProvider:
    record = entry.provider
    return record if isinstance(record, CommandProvider) else CommandProvider(record.name, "")
