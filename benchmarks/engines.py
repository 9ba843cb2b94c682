"""Engines with a real model's shape and random weights, and the flags that choose them."""

import argparse
import json
from pathlib import Path
from typing import Any

from graftwork import Engine

SHAPES = Path(__file__).parent / "shapes"


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", choices=sorted(path.name for path in SHAPES.iterdir()))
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
