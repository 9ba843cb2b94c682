"""Checks the family and the name, and writes the folder."""

import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

from graftwork.api import Command, ConfigurationError
from graftwork_commands_new_plugin import NewPluginOptions
from graftwork_commands_new_plugin.rendering import render, templates

FAMILIES = {
    "hardware": "platform",
    "schedulers": "policy",
    "loaders": "loader",
    "models": "model",
    "text": "tokenizer",
    "sampling": "sampler",
    "speculative": "proposer",
    "distributed": "launcher",
    "telemetry": "observer",
    "commands": "command",
}
"""The main kind of each family. The other families have the name of theirs."""

_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9]*([-_][a-zA-Z0-9]+)*")


class NewPluginCommand(Command):
    def run(self) -> int:
        options: NewPluginOptions = self.context.options
        template, name = _template_for(options.family), options.name
        self._check_name(kind_of(template), name)
        package = render(template, name)
        _write(Path(name), package.files)
        print(f"Wrote {name}/, with the {package.label} {name!r}. To try it:\n")
        print(textwrap.indent(f"cd {name}\n{package.steps}", "    "))
        return 0

    def _check_name(self, kind: str, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise ConfigurationError(
                f"{name!r} can't name a plugin. Start with a letter, and use letters and digits "
                "with single hyphens or underscores between them."
            )
        if name == "auto" or (kind, name) == ("command", "plugins"):
            raise ConfigurationError(f"The name {name!r} is reserved. Choose another.")
        # Two providers of one name would stop every command once both were installed.
        for provider in self.context.survey()["providers"]:
            if provider["kind"] == kind and name in (provider["name"], *provider["aliases"]):
                raise ConfigurationError(
                    f"{provider['package']} already provides {name!r}. Choose another name."
                )


def kind_of(template: str) -> str:
    """The compat family has no hook of its own. Its plugins speak another engine's commands."""
    return "command" if template == "compat" else template


def _template_for(family: str) -> str:
    template = FAMILIES.get(family, family.replace("-", "_"))
    if template in templates():
        return template
    raise ConfigurationError(
        f"There is no family or kind of provider named {family!r}. "
        f"Choose from: {', '.join(sorted([*FAMILIES, *templates()]))}."
    )


def _write(folder: Path, files: Mapping[str, str]) -> None:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ConfigurationError(f"{folder} exists already. Move it, or choose another name.")
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise ConfigurationError(
            f"{folder} can't be written: {error.strerror}. Try another folder or name."
        ) from None
