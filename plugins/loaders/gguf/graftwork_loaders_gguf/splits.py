"""Finds the file or the splits that a path names, here or on the Hub."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from graftwork.api import ConfigurationError, Source
from graftwork_loaders_gguf.paths import files_in
from graftwork_loaders_gguf.reader import File, read_file
from graftwork_loaders_standard.files import Directory, Files

logger = logging.getLogger("graftwork")

_SPLIT = re.compile(r"(.*)-\d{5}-of-(?!0{5})(\d{5})(\.gguf)", re.IGNORECASE)
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[^/]*/)*[^/]+\.gguf)", re.IGNORECASE)


def read_first(source: Source) -> File:
    """The one that holds the metadata."""
    files, names = _locate(source)
    return read_file(files.fetch(names[0]))


def read_all(source: Source) -> File:
    """The splits, as if they were one file."""
    files, names = _locate(source)
    first, *others = (read_file(files.fetch(name)) for name in names)
    if (count := first.metadata.get("split.count") or 1) != len(names):
        raise ConfigurationError(
            f"{first.path} is one of {count} splits, but is not named so. "
            "Keep the names that end like -00001-of-00002.gguf."
        )
    tensors = dict(first.tensors)
    for split in others:
        if repeated := tensors.keys() & split.tensors.keys():
            raise ConfigurationError(
                f"{split.path} repeats the tensor {min(repeated)}. Download the splits again."
            )
        tensors |= split.tensors
    return replace(first, tensors=tensors)


def _locate(source: Source) -> tuple[Files, list[str]]:
    path = Path(os.path.expanduser(source.path))
    if not os.path.exists(path) and (match := _ON_HUB.fullmatch(source.path)):
        # Only now, as the Hub's client is slow to import.
        from graftwork_loaders_standard.hub import Repository

        if not os.path.isdir(match[1]):
            names = _split_names(match[2])
            return Repository(replace(source, path=match[1]), names[0]), names
    if not os.path.exists(path):
        raise ConfigurationError(
            f"There is no file {path}. Check the path. On the Hub, it is owner/repo/file.gguf."
        )
    if source.revision:
        logger.warning("revision has no effect on the local %s.", path)
    if not path.is_dir():
        return Directory(path.parent), _split_names(path.name)
    models = sorted({_split_names(file.name)[0] for file in files_in(path)})
    if len(models) != 1:
        found = f"several models: {', '.join(models)}" if models else "no .gguf file"
        raise ConfigurationError(f"{path} holds {found}. Give the path of the file to load.")
    return Directory(path), _split_names(models[0])


def _split_names(name: str) -> list[str]:
    if not (match := _SPLIT.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{index + 1:05}-of-{count}{suffix}" for index in range(int(count))]
