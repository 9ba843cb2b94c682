"""Times one call of `Engine.generate`."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from graftwork import Engine
from graftwork.api import ConfigurationError, RequestError
from graftwork_commands_bench.options import BenchOptions
from graftwork_commands_bench.report import Report, throughput
from graftwork_commands_bench.workload import Prompt, warmup_prompts


def measure(engine: Engine, prompts: Sequence[Prompt], options: BenchOptions) -> Report:
    if warmup := warmup_prompts(options, prompts[0]):
        _generate(engine, warmup, options)
    started = perf_counter()
    metas = [result["meta_info"] for result in _generate(engine, prompts, options)]
    duration = perf_counter() - started
    inputs, outputs, cached = (
        sum(meta[f"{kind}_tokens"] for meta in metas) for kind in ("prompt", "completion", "cached")
    )
    return throughput(duration, len(prompts), inputs, outputs) | {"cached_tokens": cached}


def _generate(engine: Engine, prompts: Sequence[Prompt], options: BenchOptions) -> Any:
    shared = {"temperature": options.temperature, "ignore_eos": not options.disable_ignore_eos}
    name = "prompt" if isinstance(prompts[0].content, str) else "input_ids"
    arguments: dict[str, Any] = {
        name: [prompt.content for prompt in prompts],
        "sampling_params": [
            {**shared, "max_new_tokens": prompt.max_tokens, **(options.extra_body or {})}
            for prompt in prompts
        ],
    }
    try:
        return engine.generate(**arguments)
    except RequestError as error:
        raise ConfigurationError(f"The model can't run this workload. {error}") from None
