"""Checked access to a file's metadata."""

from typing import Any

import msgspec

from graftwork.api import ConfigurationError
from graftwork_loaders_gguf.reader import File


class Metadata:
    """The keys under one prefix. It remembers which were read."""

    def __init__(self, file: File, prefix: str) -> None:
        self._path, self._prefix = file.path, f"{prefix}."
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in file.metadata.items()
            if key.startswith(self._prefix)
        }
        self._read: set[str] = set()

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        self._read.add(key)
        if key not in self._values:
            return default
        try:
            return msgspec.convert(self._values[key], kind)
        except msgspec.ValidationError as error:
            raise self.refusal(key, f"is not valid: {error}") from None

    def require(self, key: str, kind: Any) -> Any:
        if key not in self._values:
            raise self.refusal(key, "is missing")
        return self.get(key, kind)

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read]

    def refusal(self, key: str, problem: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self._prefix}{key} in {self._path} {problem}. Use another file of this model, or "
            "the checkpoint that it was made from."
        )
