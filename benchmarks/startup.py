"""Prints the time from a new process's start to its first token, for each of two launches."""

import argparse
import json
import subprocess
import sys
import time

from benchmarks.engines import add_engine_flags

_LAUNCH = """
import json, sys
from benchmarks.engines import open_engine
with open_engine(sys.argv[1], json.loads(sys.argv[2])) as engine:
    engine.generate(input_ids=list(range(10, 138)), sampling_params={"max_new_tokens": 1})
    print("first token", flush=True)
"""


def launch(shape: str, options: object) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-c", _LAUNCH, shape, json.dumps(options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        if not (process.stdout and "first token\n" in process.stdout):
            raise RuntimeError("The engine failed before its first token.")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_engine_flags(parser)
    arguments = parser.parse_args()
    for number in (1, 2):
        seconds = round(launch(arguments.shape, arguments.options), 1)
        print(json.dumps({"launch": number, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
