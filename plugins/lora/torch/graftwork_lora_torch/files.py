"""Finds and opens an adapter's files, in a directory or on the Hub."""

import pickle
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from torch import Tensor

from graftwork.api import ConfigurationError, RequestError
from graftwork_loaders_standard.files import LFS_POINTER, DamagedFileError
from graftwork_loaders_standard.local import map_tensors

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def find_adapter(path: str, download_dir: str | None) -> Path:
    """The directory, which stays the same when a link or the Hub's branch moves on."""
    folder = Path(path).expanduser()
    return (folder if folder.exists() else _download(path, download_dir)).resolve()


def open_adapter(folder: Path) -> tuple[bytes, dict[str, Tensor]]:
    """The text of its config, and its tensors."""
    config = folder / _CONFIG
    weights = next(filter(Path.is_file, (folder / name for name in _WEIGHTS)), None)
    if not (config.is_file() and weights):
        # A trainer's checkpoints, and adapters that PEFT saves by name, are one level down.
        inner = min((found.parent for found in folder.glob(f"*/{_CONFIG}")), default=None)
        raise RequestError(
            f"Give the directory that holds {_CONFIG} and {' or '.join(_WEIGHTS)}"
            + (f", such as {inner}." if inner else ".")
        )
    return config.read_bytes(), _read_tensors(weights)


def _read_tensors(file: Path) -> dict[str, Tensor]:
    with file.open("rb") as stream:
        if stream.read(len(LFS_POINTER)) == LFS_POINTER:
            raise RequestError(f"Its {file.name} is a Git LFS pointer. Run `git lfs pull`.")
    try:
        if file.suffix == ".safetensors":
            return dict(map_tensors(file))
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except (DamagedFileError, pickle.UnpicklingError, EOFError):
        tensors = None  # PyTorch's own message advises a way that would run the file's code.
    except ConfigurationError as error:
        raise RequestError(str(error)) from None
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise RequestError(
            f"Its {file.name} is damaged, or holds more than named tensors. Copy it again, or "
            "save the adapter with PEFT's save_pretrained."
        )
    return tensors


def _download(repository: str, download_dir: str | None) -> Path:
    cache = Path(download_dir).expanduser() if download_dir else None
    try:
        folder = Path(hf_hub_download(repository, _CONFIG, cache_dir=cache)).parent
    except HFValidationError:
        raise RequestError("There is no such directory.") from None
    except Exception as error:
        raise RequestError(f"It is no directory, and can't be had from the Hub: {error}") from None
    for name in _WEIGHTS:
        try:
            # A snapshot's folder is named after its commit.
            hf_hub_download(repository, name, revision=folder.name, cache_dir=cache)
            break
        except EntryNotFoundError:
            continue
    return folder
