"""The flags of `graftwork bench`."""

from dataclasses import dataclass
from typing import Any, Literal

from graftwork.api import option


@dataclass(frozen=True)
class TrafficOptions:
    """What only a run against a server uses."""

    url: str | None = option(None, "The OpenAI-style server to measure.")
    api_key: str | None = option(None, "Its key. Default: $OPENAI_API_KEY.")
    route: Literal["completions", "chat", "generate"] = option(
        "completions", "Which of its routes to call. The last is SGLang's own."
    )
    request_rate: float | None = option(
        None, "Mean requests a second, as Poisson arrivals. Default: all at once.", minimum=1e-3
    )
    max_concurrency: int | None = option(None, "The most requests in flight.", minimum=1)
    request_timeout: float = option(
        600.0, "Seconds of silence after which a request fails.", minimum=0.001
    )
    flush_cache: bool = option(False, "Call /flush_cache after the warm-up.")


@dataclass(frozen=True)
class BenchOptions(TrafficOptions):
    """The benchmark."""

    num_prompts: int | None = option(
        None, "How many requests. Default: 200, or all in --dataset.", minimum=1
    )
    dataset: str | None = option(
        None, "Prompts from a JSON Lines or ShareGPT file instead of random ones."
    )
    prompt_format: Literal["auto", "text", "ids"] = option(
        "auto", "Random prompts as words or as token ids. Auto is text with --url, else ids."
    )
    input_len: int = option(512, "Words or ids in a random prompt.", minimum=1)
    output_len: int = option(128, "Tokens to generate, unless a dataset's row says.", minimum=1)
    range_ratio: float = option(
        1.0, "Lengths are drawn from this share of those two up to all.", minimum=0, maximum=1
    )
    shared_prefix_len: int = option(0, "Further words or ids that open prompts alike.", minimum=0)
    num_prefixes: int = option(1, "How many different such openings there are.", minimum=1)
    vocab_size: int | None = option(
        None, "Random ids stay below this. Default: the model's, or 32000 with --url.", minimum=2
    )
    seed: int = option(0, "Seeds prompts, lengths and arrivals.")
    temperature: float = option(0.0, "The sampling temperature.", minimum=0)
    disable_ignore_eos: bool = option(False, "Let outputs end early, and send no `ignore_eos`.")
    extra_body: dict[str, Any] | None = option(
        None, "Fields to add to each request; offline, to the sampling parameters."
    )
    warmup_requests: int = option(1, "Short requests to finish before timing.", minimum=0)
    json: bool = option(False, "Print the result as JSON instead of a table.")
    output_file: str | None = option(None, "Also append it to this file, as a line of JSON.")
