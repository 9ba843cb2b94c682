"""Prints the rate of `batch` spread over random adapters, and its ratio to the base model's.

One engine serves both: a step without an adapter replays the kernels of an engine without LoRA.
"""

import argparse
import json
from itertools import cycle, islice
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from benchmarks.engines import SHAPES, add_engine_flags, open_engine
from benchmarks.throughput import measure
from benchmarks.workloads import WORKLOADS


def projections(shape: str) -> dict[str, tuple[int, int]]:
    """Each one's inputs and outputs, for all seven of every layer."""
    config = json.loads((SHAPES / shape / "config.json").read_text())
    hidden, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    width = config.get("head_dim") or hidden // heads
    queries, keys = heads * width, config["num_key_value_heads"] * width
    sizes = {
        "self_attn.q_proj": (hidden, queries),
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (queries, hidden),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }
    layers = range(config["num_hidden_layers"])
    return {f"model.layers.{i}.{name}": size for i in layers for name, size in sizes.items()}


def write_adapter(folder: Path, shape: str, rank: int) -> str:
    tensors = {}
    for module, (inputs, outputs) in projections(shape).items():
        for half, size in (("A", (rank, inputs)), ("B", (outputs, rank))):
            values = torch.empty(size, dtype=torch.bfloat16).uniform_(-0.01, 0.01)
            tensors[f"base_model.model.{module}.lora_{half}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_engine_flags(parser)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["batch"])
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    shape, names = arguments.shape, [str(index) for index in range(arguments.adapters)]
    with TemporaryDirectory() as folder:
        paths = {name: write_adapter(Path(folder, name), shape, arguments.rank) for name in names}
        options = {"lora_paths": paths, "max_loras_per_batch": len(names)} | arguments.options
        with open_engine(shape, options) as engine:

            def rate(kind: str, rng: Random, adapted: bool, warms_up: bool = False) -> float:
                workload = WORKLOADS[kind](rng)
                each = list(islice(cycle(names if adapted else [""]), len(workload.prompts)))
                return measure(engine, workload.shortened() if warms_up else workload, each)

            for kind in arguments.workloads:
                rng, repeats = Random(kind), range(arguments.repeats)
                for adapted in (False, True):
                    rate(kind, rng, adapted, warms_up=True)
                base, lora = (median(rate(kind, rng, on) for _ in repeats) for on in (False, True))
                line = {"shape": shape, "workload": kind, "adapters": len(names)}
                line |= {"rank": arguments.rank, "base": round(base), "lora": round(lora)}
                print(json.dumps(line | {"ratio": round(lora / base, 3)}), flush=True)


if __name__ == "__main__":
    main()
