"""Recognises the paths that mean a GGUF model."""

import os
from pathlib import Path

MAGIC = b"GGUF"
_OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "model.pt")
_OTHER_TOKENIZERS = ("tokenizer*.json", "tokenizer.model")


def is_model(path: str) -> bool:
    return _is_gguf(path, unless=_OTHER_WEIGHTS)


def is_tokenizer(path: str) -> bool:
    return _is_gguf(path, unless=(*_OTHER_WEIGHTS, *_OTHER_TOKENIZERS))


def files_in(directory: Path) -> list[Path]:
    """Its GGUF files, less the kinds that are published beside a model."""
    names = ((file, file.name.lower()) for file in sorted(directory.iterdir()))
    return [
        file
        for file, name in names
        if name.endswith(".gguf")
        and not name.startswith(".")
        and "mmproj" not in name
        and not name.endswith("imatrix.gguf")
    ]


def _is_gguf(path: str, unless: tuple[str, ...]) -> bool:
    local = Path(os.path.expanduser(path))
    try:
        if path and local.is_dir():
            return bool(files_in(local)) and not any(any(local.glob(name)) for name in unless)
        if local.is_file() and local.suffix.lower() != ".gguf":  # Ollama names files by digest.
            with local.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    except OSError:
        pass  # Whichever loader is chosen reports it.
    return local.suffix.lower() == ".gguf" and "://" not in path
