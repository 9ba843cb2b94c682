"""Prints each loader's peak memory as a multiple of the weights that it loaded. Linux only.

The peak leaves out mapped files, which the system can drop, and what the same loader needs for a
tiny checkpoint. The model is on the CPU, so that all of its memory counts.
"""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import torch
from aiohttp import web
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from graftwork.cli import main as graftwork

LIMIT = 1.3
SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b/config.json"
TINY = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
TINY |= {"bos_token_id": 0, "eos_token_id": 0}
ENGINE = {
    "device": "cpu",
    "dtype": "bfloat16",
    "in_process": True,
    "skip_tokenizer_init": True,
    "context_length": 64,
    "max_total_tokens": 64,
    "max_running_requests": 1,
}
_LOAD = """
import json, sys
from graftwork import Engine
with Engine(**json.loads(sys.argv[1])) as engine:
    print(engine.get_server_info()["internal_states"][0]["memory_usage"]["weight"] * 2**30)
"""


def as_pt(source: Path, target: Path) -> str:
    (target / "config.json").write_bytes((source / "config.json").read_bytes())
    torch.save(load_file(source / "model.safetensors"), target / "pytorch_model.bin")
    return str(target)


def as_url(source: Path, target: Path) -> str:
    app, listener = web.Application(), socket.create_server(("127.0.0.1", 0))
    app.router.add_static("/", source)
    how = {"sock": listener, "handle_signals": False, "print": None}
    how["loop"] = asyncio.new_event_loop()
    threading.Thread(target=web.run_app, args=(app,), kwargs=how, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def as_gguf(source: Path, target: Path) -> str:
    """Q4_0 with a Q8_0 embedding, which is then the largest part."""
    config, file = json.loads((source / "config.json").read_text()), target / "model.gguf"
    writer = gguf.GGUFWriter(file, "qwen3")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        type_name = "F32" if tensor.dim() == 1 else "Q4_0" if "layers" in name else "Q8_0"
        kind = gguf.GGMLQuantizationType[type_name]
        data = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]) or name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(file)


def as_state(*flags: str) -> Callable[[Path, Path], str]:
    def write(source: Path, target: Path) -> str:
        line = ["shard", str(target), "--model", str(source), "--device=cpu", *flags]
        if graftwork([*line, "--skip-tokenizer-init"]):
            raise RuntimeError("The sharded state could not be written.")
        return str(target)

    return write


@dataclass(frozen=True)
class Case:
    convert: Callable[[Path, Path], str] = lambda source, target: str(source)
    """From a safetensors checkpoint and an empty directory to a `model_path`."""
    options: Mapping[str, Any] = field(default_factory=dict)


CASES = {
    "safetensors": Case(),
    "pt": Case(as_pt),
    "dummy": Case(options={"load_format": "dummy"}),
    "layered": Case(options={"load_format": "layered"}),
    "remote": Case(as_url),
    "sharded_state": Case(as_state()),
    "gguf": Case(as_gguf),
    "bitsandbytes": Case(options={"load_format": "bitsandbytes"}),
    "safetensors-to-fp8": Case(options={"quantization": "fp8"}),
    "layered-to-fp8": Case(options={"load_format": "layered", "quantization": "fp8"}),
    "safetensors-to-int4": Case(options={"quantization": "int4"}),
    "sharded_state-of-int4": Case(as_state("--quantization=int4")),
}


def write_random(directory: Path, **overrides: int) -> Path:
    config = AutoConfig.for_model(**json.loads(SHAPE.read_text()) | overrides)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).named_parameters()  # type: ignore[no-untyped-call]
    tensors = {
        name: torch.empty(blank.shape, dtype=torch.bfloat16).uniform_(-0.1, 0.1)
        for name, blank in parameters
    }
    config.save_pretrained(directory)
    save_file(tensors, directory / "model.safetensors")
    return directory


def unmapped_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * sum(int(x.split()[1]) for x in lines if x.startswith(("RssAnon", "RssShmem")))


def measure(case: Case, source: Path) -> tuple[int, float]:
    """The peak of a new process that loads it, sampled each millisecond, and its weights' bytes."""
    with TemporaryDirectory(dir=source.parent) as target:
        options = {**ENGINE, **case.options, "model_path": case.convert(source, Path(target))}
        command, peak = [sys.executable, "-c", _LOAD, json.dumps(options)], 0
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            while process.poll() is None:
                peak = max(peak, unmapped_bytes(process.pid))
                time.sleep(0.001)
            if process.returncode:
                raise RuntimeError("The engine failed to start.")
            return peak, float(process.communicate()[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"Default: all of {', '.join(CASES)}.")
    parser.add_argument("--directory", help="For the checkpoints: 3 GB on a disk, not in memory.")
    arguments, worst = parser.parse_args(), 0.0
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"There is no case {unknown.pop()!r}.")
    with TemporaryDirectory(dir=arguments.directory) as root:
        tiny, large = write_random(Path(root, "tiny"), **TINY), write_random(Path(root, "large"))
        for name in arguments.cases or CASES:
            (idle, few), (peak, weights) = measure(CASES[name], tiny), measure(CASES[name], large)
            used = peak - (idle - few)
            worst = max(worst, ratio := used / weights)
            sizes = {"weights_mib": round(weights / 2**20), "peak_mib": round(used / 2**20)}
            print(json.dumps({"case": name, **sizes, "ratio": round(ratio, 2)}), flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
