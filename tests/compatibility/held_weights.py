"""Records how each architecture holds its weights: `python -m tests.compatibility.held_weights`.

A sharded state stores them in that form. So a model that renamed, reordered or split them in
another way would refuse the states that users have, or answer wrongly from them.
"""

import tempfile
import zlib
from pathlib import Path

import torch

from graftwork.cli.model import load_model
from tests.support.checkpoints import edit_weights, write_checkpoint
from tests.support.encoders import Checkpoint
from tests.support.variants import ALL
from tests.support.vision import FAMILIES, write_vision_model
from tools.public_surface import update

SNAPSHOT = Path(__file__).parent / "held_weights.json"
DECODERS = [name for name in ALL if "-" not in name]
ENCODERS = ["bert", "roberta"]
ARCHITECTURES = [*DECODERS, *ENCODERS, *FAMILIES]


def pattern(name, like):
    """Values that every machine agrees on, unlike random ones, and that survive any float type."""
    steps = torch.arange(like.numel()) ** 2 + zlib.crc32(name.encode())
    return (steps % 65521 % 127 / 64 - 1).view(like.shape).to(like.dtype)


def checksum(path, rank=0, **layout):
    options = {"model_path": str(path), "device": "cpu", "skip_tokenizer_init": True, **layout}
    total = 0
    with load_model(options | {"dtype": "float32"}, rank) as loaded:
        for name, weight in sorted(loaded.context.weights.items()):
            total = zlib.crc32(f"{name}{tuple(weight.shape)}".encode(), total)
            total = zlib.crc32(weight.contiguous().numpy(), total)
    return f"{total:08x}"


def held_by(architecture, path):
    if architecture in ENCODERS:
        Checkpoint(path, architecture)
    elif architecture in FAMILIES:
        write_vision_model(path, architecture)
    else:
        write_checkpoint(path, architecture, False, **ALL[architecture])
    edit_weights(path, lambda stored: {name: pattern(name, like) for name, like in stored.items()})
    facts = {f"alone {checksum(path)}"}
    if architecture not in ENCODERS:
        facts.add(f"as the second of two ranks {checksum(path, 1, tp_size=2)}")
    return facts


def current():
    with tempfile.TemporaryDirectory() as folder:
        return {name: held_by(name, Path(folder, name)) for name in ARCHITECTURES}


if __name__ == "__main__":
    update(SNAPSHOT, current)
