"""Graftwork against a native build of llama.cpp on this machine's CPU, in interleaved runs."""

import argparse
import json
import os
import random
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from huggingface_hub import snapshot_download

from benchmarks import llama_cpp
from graftwork import Engine

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
WORKLOADS = ["decode", "prefill", "batch"]
PROMPT, OUTPUT, LONG_PROMPT, REQUESTS, BATCH_OUTPUT = 128, 128, 512, 32, 64


def checkpoint(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def ours(engine: Engine, workload: str) -> float:
    def seconds(requests: int, prompt: int, output: int) -> float:
        prompts = [random.choices(range(100, 30000), k=prompt) for _ in range(requests)]
        parameters = {"temperature": 0, "max_new_tokens": output, "ignore_eos": True}
        start = time.perf_counter()
        engine.generate(input_ids=prompts, sampling_params=parameters)
        return time.perf_counter() - start

    if workload == "decode":  # llama-bench leaves the prompt's time out too.
        return OUTPUT / (seconds(1, PROMPT, OUTPUT + 1) - seconds(1, PROMPT, 1))
    if workload == "prefill":
        return LONG_PROMPT / seconds(1, LONG_PROMPT, 1)
    return REQUESTS * BATCH_OUTPUT / seconds(REQUESTS, PROMPT, BATCH_OUTPUT + 1)


def theirs(file: Path, workload: str, threads: int) -> float:
    common = ["-m", file, "-t", threads]
    if workload == "batch":
        sizes = ["-npp", PROMPT, "-ntg", BATCH_OUTPUT, "-npl", REQUESTS]
        context = ["-c", REQUESTS * (PROMPT + BATCH_OUTPUT), "-tb", threads]
        text = llama_cpp.run("llama-batched-bench", *common, *sizes, *context, *_JSON_BATCH)
        return REQUESTS * BATCH_OUTPUT / float(_record(text, '"speed_tg"')["t"])
    is_decode = workload == "decode"
    sizes = ["-p", 0, "-n", OUTPUT, "-d", PROMPT] if is_decode else ["-p", LONG_PROMPT, "-n", 0]
    text = llama_cpp.run("llama-bench", *common, *sizes, "-r", 1, "-o", "jsonl")
    return float(_record(text, '"avg_ts"')["avg_ts"])


_JSON_BATCH = ("--output-format", "jsonl")


def _record(text: str, key: str) -> Any:
    line = next(line for line in text.splitlines() if key in line)
    return json.loads(line[line.index("{") :])


def compare(model: str, kind: str, args: argparse.Namespace) -> None:
    source, name = checkpoint(model), Path(model).name
    file = llama_cpp.gguf(source, name, kind)
    options = {"model_path": str(source if kind == "bf16" else file), "dtype": "bfloat16"}
    with Engine(**options | {"device": "cpu", "log_level": "warning"} | args.options) as engine:
        for workload in args.workloads:
            ours(engine, workload)
            rounds = [
                (ours(engine, workload), theirs(file, workload, args.threads))
                for _ in range(args.rounds)
            ]
            print(name, kind, workload, [f"{a:.0f}/{b:.0f}" for a, b in rounds], file=sys.stderr)
            rates = " | ".join(f"{median(column):,.0f}" for column in zip(*rounds, strict=True))
            ratio = median(a / b for a, b in rounds)
            print(f"| {name} | {kind} | {workload} | {rates} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--types", nargs="+", default=["bf16", "Q8_0"], help="Q4_0, for instance.")
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--options", type=json.loads, default={}, help="More Engine keywords, as a JSON object."
    )
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    print(
        "| Model | Weights | Workload | Graftwork | llama.cpp | Ratio |\n|---|---|---|---|---|---|"
    )
    for model in args.models:
        for kind in args.types:
            compare(model, kind, args)


if __name__ == "__main__":
    main()
