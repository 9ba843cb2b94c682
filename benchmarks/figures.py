"""Runs the benchmarks behind every GPU figure in the docs, and prints their lines of JSON.

Each line gains the name of its run, under `figure`. A run that fails doesn't stop the others.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

from benchmarks.engines import shape_argument
from benchmarks.workloads import HEADLINE


@dataclass(frozen=True)
class Run:
    benchmark: str
    size: str
    flags: str = ""
    options: dict[str, Any] = field(default_factory=dict)


def _throughput(size: str, workloads: str, **options: Any) -> Run:
    return Run("throughput", size, f"--workloads {workloads}", options)


SIZES = {"large": "llama-3.1-8b", "small": "qwen3-0.6b", "experts": "qwen3-30b-a3b"}
_SHARING = "prefix-32 prefix-system"
RUNS = {
    "headline-large": _throughput("large", " ".join(HEADLINE)),
    "headline-small": _throughput("small", " ".join(HEADLINE)),
    "loads-large": _throughput("large", f"{_SHARING} single-long users --repeats 1"),
    "loads-small": _throughput("small", f"{_SHARING} single-long users"),
    "unshared-large": _throughput(
        "large", f"{_SHARING} batch --repeats 1", disable_shared_prefix_attention=True
    ),
    "unshared-small": _throughput(
        "small", f"{_SHARING} batch", disable_shared_prefix_attention=True
    ),
    "deterministic": _throughput(
        "large", "single batch prefill --repeats 1", enable_deterministic_inference=True
    ),
    "experts": _throughput("experts", "single batch --repeats 1"),
    "fp8": _throughput("large", "single batch", quantization="fp8"),
    "int4": _throughput("large", "single", quantization="int4"),
    "serving": Run("serving", "large", "--repeats 1"),
    "grammar": Run("grammar", "large", "--length 256"),
    "lora": Run("lora", "large"),
    "host-tier": Run("host_tier", "large"),
    "speculation": Run("speculation", "large", "--repeats 1"),
    "startup": Run("startup", "small"),
    "host-cost": Run("host_cost", "small"),
}


def succeeds(name: str, shape: str, options: dict[str, Any]) -> bool:
    run = RUNS[name]
    command = [sys.executable, "-m", f"benchmarks.{run.benchmark}", shape, *run.flags.split()]
    command += ["--options", json.dumps(run.options | options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith("{"):
                print(json.dumps({"figure": name, **json.loads(line)}), flush=True)
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--options", type=json.loads, default={}, help="More Engine keywords.")
    for size, shape in SIZES.items():
        parser.add_argument(f"--{size}", type=shape_argument, default=shape, metavar="SHAPE")
    arguments = parser.parse_args()
    failed = [
        name
        for name in arguments.only
        if not succeeds(name, getattr(arguments, RUNS[name].size), arguments.options)
    ]
    if failed:
        sys.exit(f"These runs failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
