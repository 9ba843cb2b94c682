"""Writes docs/options.md from the options classes: `python -m tools.options_reference`."""

import json
import textwrap
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from pathlib import Path

from graftwork.cli.dispatch import LineOptions
from graftwork.cli.flags import shape_of, summary_of
from graftwork.cli.names import as_flag
from graftwork.registry import Entry, Registry, catalog, sglang
from graftwork.registry.options import Option, declared_options
from graftwork.registry.settings import CORE_OPTIONS
from graftwork.registry.setup import options_owners
from graftwork_server.options import ServerOptions

PAGE = Path(__file__).parent.parent / "docs" / "options.md"

INTRODUCTION = """\
# Options

`python -m tools.options_reference` writes this page from the code.

An engine option is a flag (`--page-size 16`), a key of a [config file](server.md#config-files)
(`page-size: 16`) and a keyword of `Engine` (`page_size=16`). A plugin's options exist once its
package is installed."""


def render() -> str:
    entries = [e for e in Registry() if e.package in catalog.PACKAGES and e.provider.options]
    commands = [entry for entry in entries if entry.kind.name == "command"]
    plugins = options_owners(entry for entry in entries if entry not in commands)
    served = (*CORE_OPTIONS, *plugins, LineOptions, ServerOptions)

    blocks = [INTRODUCTION, "## The engine"]
    for cls in CORE_OPTIONS:
        blocks += [f"### {summary_of(cls)}", _table(declared_options(cls))]
    blocks.append("## Plugins")
    for options_class, package in plugins.items():
        title = f"### {summary_of(options_class) or 'Options'} (`{package}`)"
        blocks += [title, _table(declared_options(options_class))]
    blocks += ["## Commands", "Those that take the engine's options also take these:"]
    blocks.append(_table(declared_options(LineOptions)))
    for entry in commands:
        blocks += _command(entry)
    blocks += _foreign_flags({o.name for cls in served if cls for o in declared_options(cls)})
    return "\n\n".join(blocks) + "\n"


def _command(entry: Entry) -> Iterator[str]:
    record = entry.provider
    bare = getattr(record, "positionals", ())
    yield f"### `{' '.join(['graftwork', entry.name, *map(str.upper, bare)])}`"
    yield record.summary
    if record.options:
        yield _table(declared_options(record.options), bare)


def _table(options: Iterable[Option], bare: Collection[str] = ()) -> str:
    rows = ["| Flag | Value | Default | Meaning |", "|---|---|---|---|"]
    for option in options:
        flags = map(as_flag, (option.name, *option.info.aliases))
        names = _code([option.name.upper()] if option.name in bare else flags)
        is_unset = option.default in (None, "", ())
        default = "" if is_unset else _code([json.dumps(option.default).strip('"')])
        cells = (names, _values(option), default, option.info.help)
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(rows)


def _values(option: Option) -> str:
    if option.choices:
        return _code(map(str, option.choices))
    low, high = option.info.minimum, option.info.maximum
    kind = {"bool": "boolean", "json": "JSON"}.get(shape_of(option), shape_of(option))
    bounds = (f" from {low}" if low is not None else "", f" to {high}" if high is not None else "")
    return kind + "".join(bounds)


def _foreign_flags(declared: Collection[str]) -> Iterator[str]:
    flags = dict.fromkeys(sglang.FLAGS.values())
    left = [flag for flag in flags if not sglang.declared_spelling(flag.name, declared)]
    introductions = {
        "refused": "Each stops the start, unless it is false or has the value shown.",
        "ignored": "Each is accepted with one warning.",
    }
    for treatment, introduction in introductions.items():
        yield f"## SGLang's flags that are {treatment}"
        yield f"{introduction} A plugin that declares one takes it over."
        chosen = (flag for flag in left if flag.treatment == treatment)
        for reason, group in groupby(chosen, lambda flag: flag.reason):
            names = sorted("=".join((as_flag(flag.name), *flag.defaults[:1])) for flag in group)
            text = f"**{reason[0].upper()}{reason[1:]}:** {_code(names)}."
            yield textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
