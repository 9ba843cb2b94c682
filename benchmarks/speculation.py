"""Prints a line of JSON with what speculation costs where it doesn't help, or gains where it does.

Given a shape, three engines run in turn: a plain one, and two with a proposer that is always wrong,
its draft length pinned or adaptive. Given `copy-and-edit`, NGRAM and a plain engine take turns on
real weights.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from benchmarks.engines import open_engine, shape_argument
from benchmarks.throughput import run
from graftwork import Engine
from graftwork.api import DraftRequest, Drafts, Proposer, Provider, hookimpl

DRAFTS = 4
CODE = '''def summarize(orders, tax_rate):
    """Return the total, the average and the largest of the orders."""
    total = 0
    largest = None
    for order in orders:
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price = price - price * order["discount"]
        total = total + price
        if largest is None or price > largest:
            largest = price
    average = total / len(orders) if orders else 0
    return {"total": total * (1 + tax_rate), "average": average, "largest": largest}
'''
ANSWER_START = "```python\ndef summarize(items,"
"""Without it, so small a model copies the code and edits nothing."""
EDIT = f"Rename the argument `orders` to `items` in this code.\n\n```python\n{CODE}```"


class Wrong(Proposer):
    """Random weights draw any one token about never."""

    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        counts = [request.max_drafts for request in requests]
        return Drafts(counts=counts, token_ids=[3] * sum(counts))


@hookimpl
def graftwork_proposers() -> Iterator[Provider]:
    yield Provider("wrong", Wrong)


def costs(shape: str, options: dict[str, Any], repeats: int) -> dict[str, Any]:
    def rates(own: dict[str, Any], **counts: int) -> dict[str, float]:
        with open_engine(shape, own | options) as engine:
            found = {name: median(run(engine, name, count)) for name, count in counts.items()}
            state = engine.get_server_info()["internal_states"][0]
            return found | {"accept_length": state.get("avg_spec_accept_length", 1)}

    wrong = {"plugins": ["benchmarks.speculation"], "speculative_algorithm": "wrong"}
    drafting = wrong | {"speculative_num_steps": DRAFTS}
    plain = rates({}, single=repeats, batch=1)
    pinned = rates(drafting | {"speculative_adaptive": False}, single=repeats)
    adaptive = rates(drafting, single=repeats, batch=1)
    return {
        "shape": shape,
        "verify_step_cost": round(plain["single"] / pinned["single"] * pinned["accept_length"], 3),
        "accept_length": pinned["accept_length"],
        "single_ratio": round(adaptive["single"] / plain["single"], 3),
        "batch_ratio": round(adaptive["batch"] / plain["batch"], 3),
        "plain_rates": {name: round(plain[name], 1) for name in ("single", "batch")},
    }


def copy_and_edit(model: str, options: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Whole requests are timed, their prompts included."""
    prompt = f"<|im_start|>user\n{EDIT}<|im_end|>\n<|im_start|>assistant\n{ANSWER_START}"
    keywords: dict[str, Any] = {"model_path": model, "max_total_tokens": 2048}
    keywords |= {"log_level": "warning"} | options
    rates: dict[str, list[float]] = {"plain": [], "ngram": []}
    parameters, texts = {"temperature": 0, "stop": "```", "max_new_tokens": 256}, set()
    with Engine(**keywords) as plain, Engine(**keywords, speculative_algorithm="NGRAM") as ngram:
        for _ in range(repeats):
            for runs, engine in zip(rates.values(), (plain, ngram), strict=True):
                engine.flush_cache()
                start = time.perf_counter()
                result = engine.generate(prompt, parameters)
                runs.append(len(result["output_ids"]) / (time.perf_counter() - start))
                texts.add(result["text"])
    return {
        "model": model,
        "ratio": round(median(b / a for a, b in zip(*rates.values(), strict=True)), 2),
        "runs": {name: [round(rate, 1) for rate in runs] for name, runs in rates.items()},
        "same_text": len(texts) == 1,
        "tokens": len(result["output_ids"]),
        **{key: value for key, value in result["meta_info"].items() if key.startswith("spec_")},
        "text": result["text"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "what", type=lambda text: text if text == "copy-and-edit" else shape_argument(text)
    )
    parser.add_argument("--options", type=json.loads, default={}, help="More Engine keywords.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.what == "copy-and-edit":
        line = copy_and_edit(arguments.model, arguments.options, arguments.repeats)
    else:
        line = costs(arguments.what, arguments.options, arguments.repeats)
    print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
