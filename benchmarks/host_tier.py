"""Prints the time to a long prompt's first token: recomputed, and from the host tier.

The device has room for one prompt, so each evicts the one before it.
"""

import argparse
import json
import time
from random import Random
from statistics import median

from benchmarks.engines import add_engine_flags, open_engine
from graftwork import Engine

_SPARE_TOKENS = 64


def first_token(engine: Engine, prompt: list[int]) -> tuple[float, dict[str, int]]:
    """Milliseconds, with no earlier copy under way, and where its tokens were found."""
    while engine.get_server_info()["internal_states"][0]["num_tier_transfers"]:
        time.sleep(0.005)
    started = time.perf_counter()
    result = engine.generate(
        input_ids=prompt, sampling_params={"temperature": 0, "max_new_tokens": 1}
    )
    elapsed = time.perf_counter() - started
    assert isinstance(result, dict)
    return elapsed * 1000, result["meta_info"]["cached_tokens_details"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_engine_flags(parser)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rng, count = Random(0), arguments.repeats + 1
    prompts = [rng.choices(range(1000), k=arguments.tokens) for _ in range(count)]
    options = {
        "enable_hierarchical_cache": True,
        "max_total_tokens": arguments.tokens + _SPARE_TOKENS,
        "hicache_ratio": count,
        "max_running_requests": 4,
    }
    with open_engine(arguments.shape, options | arguments.options) as engine:
        # The first of each round warms up.
        recomputed, loaded = ([first_token(engine, p) for p in prompts][1:] for _ in range(2))
    slow, fast = (median(ms for ms, _ in times) for times in (recomputed, loaded))
    line = {"shape": arguments.shape, "tokens": arguments.tokens}
    line |= {"recompute_ms": round(slow, 1), "host_ms": round(fast, 1)}
    line |= {"ratio": round(slow / fast, 2), "from_host": [found["host"] for _, found in loaded]}
    print(json.dumps(line))


if __name__ == "__main__":
    main()
