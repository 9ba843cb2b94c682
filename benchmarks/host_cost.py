"""Prints the host's time for a decode step, measured with a model that does nothing."""

import argparse
import json
import time
from contextlib import closing
from itertools import pairwise
from random import Random
from statistics import median
from typing import Any

from benchmarks.engines import add_engine_flags, open_engine
from graftwork import Engine

LOADS = ((1, 0), (256, 0), (2560, 0), (256, 10_000))
"""Running and waiting requests."""
_VOCAB_SIZE = 256
_OUTPUT_TOKENS = 16_000
_WINDOW_SECONDS = 0.25


def _state(engine: Engine) -> dict[str, Any]:
    state: dict[str, Any] = engine.get_server_info()["internal_states"][0]
    return state


def measure(engine: Engine, running: int, waiting: int) -> float:
    """Seconds a step: the median over a few windows in which the load stands still."""
    rng = Random(0)
    prompts = [rng.choices(range(_VOCAB_SIZE), k=64) for _ in range(running + waiting)]
    silent = {"max_new_tokens": _OUTPUT_TOKENS, "stream_interval": _OUTPUT_TOKENS}
    parameters = silent | {"ignore_eos": True, "temperature": 0}
    with closing(engine.generate(input_ids=prompts, sampling_params=parameters, stream=True)):
        while _state(engine)["num_running_reqs"] < running:
            time.sleep(0.01)
        marks = []
        for _ in range(4):
            time.sleep(_WINDOW_SECONDS)
            state = _state(engine)
            if (state["num_running_reqs"], state["num_waiting_reqs"]) != (running, waiting):
                raise RuntimeError(f"The load changed while it was measured: {state}")
            marks.append((time.perf_counter(), state["num_steps"]))
    return float(median((t1 - t0) / (n1 - n0) for (t0, n0), (t1, n1) in pairwise(marks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_engine_flags(parser)
    arguments = parser.parse_args()
    for running, waiting in LOADS:
        options = {
            "plugins": ["benchmarks.idle_model"],
            "model_impl": "idle",
            "json_model_override_args": {"vocab_size": _VOCAB_SIZE, "eos_token_id": 0},
            "max_running_requests": running,
            "max_total_tokens": min(running + 1, 640) * _OUTPUT_TOKENS,
        }
        with open_engine(arguments.shape, options | arguments.options) as engine:
            microseconds = round(measure(engine, running, waiting) * 1e6)
        line = {"running": running, "waiting": waiting, "microseconds": microseconds}
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
