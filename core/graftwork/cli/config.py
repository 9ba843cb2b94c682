"""Reads a `--config` file: a YAML mapping from flag names to values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from graftwork.api import ConfigurationError

VERSION = "1"


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any
    """A scalar stays text, for its option to convert: YAML would read `007` as 7."""
    place: str

    @property
    def name(self) -> str:
        return self.key.strip().lstrip("-").replace("-", "_").lower()


def read_config(path: str) -> list[Setting]:
    """The settings in the file's order, less the optional `version`."""
    try:
        with Path(path).expanduser().open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
        settings = [
            Setting(str(key.value), _value(node), f"{path}, line {key.start_mark.line + 1}")
            for key, node in _pairs(root, path)
        ]
    except OSError as error:
        raise ConfigurationError(f"Can't read --config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # Not the error's own text, which may quote a line that holds a key.
        marks = filter(None, (error.context_mark, error.problem_mark))
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks))
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ConfigurationError(f"{path}, line {lines}: this is not YAML: {cause}.") from None
    except yaml.YAMLError:
        raise ConfigurationError(f"{path} is not text in UTF-8. Save it as that.") from None
    except Exception as error:  # A value that doesn't fit its tag fails in many ways.
        raise ConfigurationError(f"{path} holds a value that can't be read: {error}.") from None
    for setting in settings:
        if setting.name == "version" and setting.value != VERSION:
            raise ConfigurationError(
                f"{setting.place}: version {setting.value} is unknown. "
                f"This release reads version {VERSION}."
            )
    return [setting for setting in settings if setting.name != "version"]


def _pairs(root: yaml.Node | None, path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    if root is None or root.tag.endswith(":null"):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigurationError(
            f"{path}, line {root.start_mark.line + 1}: write each option as `name: value`, "
            "with a space after the colon."
        )
    return list(root.value)


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return yaml.SafeLoader("").construct_document(node)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item) for item in node.value]
    return None if node.tag.endswith(":null") else node.value
