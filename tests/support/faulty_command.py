"""A plugin whose command shows a traceback for a bad word."""

from dataclasses import dataclass

from graftwork.api import Command, CommandProvider, hookimpl, option


@dataclass(frozen=True)
class Options:
    number: str = option("", "What to double.")


class Double(Command):
    def run(self):
        print(2 * int(self.context.options.number))
        return 0


@hookimpl
def graftwork_commands():
    yield CommandProvider(
        "double", Double, options=Options, positionals=("number",), engine_flags=False
    )
