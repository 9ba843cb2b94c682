"""An engine's options, before it starts."""

import os
import secrets
import sys
from collections.abc import Mapping
from typing import Any

from graftwork.api import ConfigurationError
from graftwork.registry import Setup
from graftwork.registry.options import build_options
from graftwork.registry.settings import ProcessOptions


class ServerArgs:
    """`Engine`'s keywords as an object. Each option, a plugin's too, is a checked attribute."""

    _given: dict[str, Any]
    _values: dict[str, Any]

    def __init__(self, **options: Any) -> None:
        vars(self).update(_given=options, _values=Setup(options).values())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"There is no option {name!r}.")
        return self._values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).update(vars(ServerArgs(**{**self._given, name: value})))

    def __repr__(self) -> str:
        return f"ServerArgs({', '.join(f'{k}={v!r}' for k, v in self._given.items())})"


def engine_options(server_args: ServerArgs | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The options to start with. What both processes must agree on is decided here."""
    if not isinstance(server_args, ServerArgs | None):
        raise ConfigurationError("server_args must be a ServerArgs. Name the model by model_path.")
    decided = {
        "log_level": "info" if server_args else "error",
        "random_seed": secrets.randbits(31),
        "show_progress": sys.stderr is not None and sys.stderr.isatty(),
    }
    given = {**(server_args._given if server_args else {}), **keywords}
    if given.get("log_level") is None:
        given["log_level"] = _level_from_environment()
    return decided | {name: value for name, value in given.items() if value is not None}


def _level_from_environment() -> str | None:
    level = os.environ.get("SGLANG_LOGGING_LEVEL", "").lower()
    if not level:
        return None
    try:
        given = {"log_level": "warning" if level == "warn" else level}
        return build_options(ProcessOptions, given).log_level
    except ConfigurationError as error:
        raise ConfigurationError(f"SGLANG_LOGGING_LEVEL: {error}") from None
