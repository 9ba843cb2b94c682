"""Prints a line of JSON for each workload, with its median rate in tokens a second."""

import argparse
import json
import time
from random import Random
from statistics import median

from benchmarks.engines import add_engine_flags, open_engine
from benchmarks.workloads import HEADLINE, USER_COUNTS, WORKLOADS, Workload
from graftwork import Engine


def measure(engine: Engine, workload: Workload, lora_path: list[str] | None = None) -> float:
    parameters = [
        {"temperature": workload.temperature, "max_new_tokens": length, "ignore_eos": True}
        for length in workload.output_lengths
    ]
    start = time.perf_counter()
    results = engine.generate(
        input_ids=workload.prompts, sampling_params=parameters, lora_path=lora_path
    )
    seconds = time.perf_counter() - start
    if [len(result["output_ids"]) for result in results] != workload.output_lengths:
        raise RuntimeError("A request ended early.")
    return workload.counted_tokens / seconds


def run(engine: Engine, name: str, repeats: int) -> list[float]:
    """Each run has new ids, so that none finds an earlier one in the prefix cache."""
    rng = Random(name)
    measure(engine, WORKLOADS[name](rng).shortened())
    return [measure(engine, WORKLOADS[name](rng)) for _ in range(repeats)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_engine_flags(parser)
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, "users"], default=HEADLINE)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    names = [name for name in arguments.workloads if name != "users"]
    if "users" in arguments.workloads:
        names += [f"users-{count}" for count in USER_COUNTS]
    with open_engine(arguments.shape, arguments.options) as engine:
        info = engine.get_server_info()
        for name in names:
            rates = run(engine, name, arguments.repeats)
            line = {
                "shape": arguments.shape,
                "workload": name,
                "options": arguments.options,
                "rate": round(median(rates), 1),
                "runs": [round(rate) for rate in rates],
                "prefill_attention": info["prefill_attention_backend"],
                "kv_gib": round(info["internal_states"][0]["memory_usage"]["kvcache"], 1),
            }
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
