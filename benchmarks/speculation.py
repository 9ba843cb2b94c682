"""Prints a line of JSON with what speculation costs where it doesn't help, or gains where it does.

Given a shape, one engine runs with a proposer that is always wrong. Its choice of draft length is
switched between runs, so that plain, pinned and adaptive steps share one start-up. Given
`copy-and-edit`, NGRAM and a plain engine take turns on real weights.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.engines import open_engine, shape_argument
from benchmarks.throughput import measure
from benchmarks.workloads import WORKLOADS, Workload
from graftwork import Engine
from graftwork.api import DraftRequest, Drafts, Proposer, Provider, hookimpl
from graftwork.scheduler import Scheduler
from graftwork.scheduler.draft_length import AdaptiveLength, DraftLength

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


class Plugin:
    @hookimpl
    def graftwork_proposers(self) -> Iterator[Provider]:
        yield Provider("wrong", Wrong)


class Switchable:
    """An engine whose idle scheduler is told anew how to draft, or to run without that half."""

    def __init__(self, shape: str, options: dict[str, Any]) -> None:
        own = {"speculative_algorithm": "wrong", "speculative_num_steps": DRAFTS}
        own |= {"plugins": [Plugin()], "in_process": True, "context_length": 2304}
        with patch.object(Scheduler, "draft", autospec=True) as draft:
            self.engine = open_engine(shape, own | options)
        self._scheduler, _, self._max_queries, _ = draft.call_args.args

    def rate(self, workload: Workload, length: type[DraftLength] | None) -> float:
        self.engine.flush_cache()
        self._scheduler._drafting = None
        if length:
            self._scheduler.draft(length(DRAFTS), self._max_queries)
        return measure(self.engine, workload)


def costs(shape: str, options: dict[str, Any], scale: float) -> dict[str, Any]:
    def workload(name: str, share: float) -> Workload:
        whole = WORKLOADS[name](Random(name))
        return replace(whole, output_lengths=[max(int(n * share), 2) for n in whole.output_lengths])

    subject = Switchable(shape, options)
    single, batch = workload("single", scale), workload("batch", scale / 2)
    with subject.engine as engine:
        subject.rate(single.shortened(), DraftLength)
        plain, pinned = subject.rate(single, None), subject.rate(single, DraftLength)
        accept_length = engine.get_server_info()["internal_states"][0]["avg_spec_accept_length"]
        adaptive = subject.rate(single, AdaptiveLength)
        subject.rate(batch.shortened(), None)
        batch_plain, batch_adaptive = subject.rate(batch, None), subject.rate(batch, AdaptiveLength)
    return {
        "shape": shape,
        "verify_step_cost": round(plain / pinned * accept_length, 3),
        "accept_length": accept_length,
        "single_ratio": round(adaptive / plain, 3),
        "batch_ratio": round(batch_adaptive / batch_plain, 3),
        "plain_rates": {"single": round(plain, 1), "batch": round(batch_plain, 1)},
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
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the output lengths.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.what == "copy-and-edit":
        line = copy_and_edit(arguments.model, arguments.options, arguments.repeats)
    else:
        line = costs(arguments.what, arguments.options, arguments.scale)
    print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
