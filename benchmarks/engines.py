"""Engines with a real model's shape and random weights, and the flags that choose them."""

import argparse
import json
from pathlib import Path
from typing import Any

from graftwork import Engine

SHAPES = Path(__file__).parent / "shapes"


def shape_argument(text: str) -> str:
    """The name of one of `SHAPES`, or the absolute path of any other folder with a config."""
    names = sorted(path.name for path in SHAPES.iterdir())
    if text in names:
        return text
    if Path(text, "config.json").is_file():
        return str(Path(text).absolute())
    raise argparse.ArgumentTypeError(f"give {', '.join(names)} or a folder with a config.json")


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", type=shape_argument, help="A name in shapes/, or a folder.")
    parser.add_argument(
        "--options", type=json.loads, default={}, help="More Engine keywords, as a JSON object."
    )


def engine_keywords(shape: str, options: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "model_path": str(SHAPES / shape),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "dtype": "bfloat16",
        "context_length": 16384,
        "log_level": "warning",
    }
    return defaults | options


def open_engine(shape: str, options: dict[str, Any]) -> Engine:
    return Engine(**engine_keywords(shape, options))
