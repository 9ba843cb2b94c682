"""Each script here runs in its packer's environment, and is given a list of jobs in JSON.

A job has a `plain` checkpoint, and writes `packed` and its library's reading of that, `unpacked`.
"""

import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file


def jobs():
    return json.loads(sys.argv[1])


def read(directory):
    files = Path(directory).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def write(plain, directory, tensors):
    shutil.copytree(plain, directory)
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, Path(directory, "model.safetensors"), {"format": "pt"})


def write_unpacked(job, marker, unpack):
    """`unpack` makes a weight from the tensors of a layer that has `marker`, by last name."""
    tensors = read(job["packed"])
    for layer in [name.removesuffix(marker) for name in tensors if name.endswith(f".{marker}")]:
        names = [name for name in tensors if name.startswith(layer) and name != f"{layer}bias"]
        parts = {name.removeprefix(layer): tensors.pop(name) for name in names}
        tensors[f"{layer}weight"] = unpack(parts).float()
    write(job["plain"], job["unpacked"], tensors)
